"""A job from start to finish, whoever does its rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import umbel
from umbel.decoding.randomness import fresh_seed
from umbel.errors import UmbelError
from umbel.jobs.answers import CONCURRENCY, answers, rehearse
from umbel.jobs.fingerprint import fingerprint
from umbel.jobs.lines import Tally, to_line
from umbel.jobs.manifest import Manifest
from umbel.jobs.output import Output
from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.recipe import Recipe


class JobSpec(NamedTuple):
    model: str
    load: dict[str, Any]  # the options of `umbel.load`
    recipe: Recipe
    concurrency: int = CONCURRENCY
    version_1: bool = False  # a record of that version is there, and needs its hash of the model


class Workers(Protocol):
    fingerprint: dict[str, str]  # of their model

    def lines(self, source: InputFile, rows: range, seed: int) -> Iterator[bytes]:
        """The output for those rows, in order."""


class ThisProcess:
    def __init__(self, model: "umbel.LanguageModel", work: JobSpec) -> None:
        rehearse(model, work.recipe)
        self.model, self._work = model, work
        self.fingerprint = fingerprint(model.info, work.load, version_1=work.version_1)

    def lines(self, source: InputFile, rows: range, seed: int) -> Iterator[bytes]:
        work, read = self._work, source.rows(rows.start, rows.stop)
        return map(to_line, answers(self.model, work.recipe, seed, read, work.concurrency))


@contextmanager
def this_process(work: JobSpec) -> Iterator[ThisProcess]:
    with umbel.load(work.model, **work.load) as model:
        yield ThisProcess(model, work)


def run_job(
    source: InputFile,
    output: Output,
    work: JobSpec,
    seed: int | None = None,
    hire: Callable[[JobSpec], AbstractContextManager[Workers]] = this_process,
    report: Callable[[Tally], None] = lambda _: None,
    limit: int | None = None,
) -> Tally:
    """`report` is called once at the start, with what an earlier run did, and after each row.
    A `limit` stops the job at that many rows, and is no part of what it records."""
    settings = source.identity | {"options": work.recipe.identity}
    earlier = output.earlier_job(seed, settings, source.count)  # may refuse before the model loads
    work = work._replace(version_1=earlier is not None and earlier[0].version == 1)
    with hire(work) as workers:
        settings |= workers.fingerprint
        hashed_otherwise = ("model", "tokenizer") if work.version_1 else ()
        old = {name: settings.pop(f"version_1_{name}") for name in hashed_otherwise}
        if seed is None and work.recipe.scores:
            seed = 0  # scoring draws nothing, so two runs need not differ
        new = Manifest(fresh_seed() if seed is None else seed, settings)
        manifest, kept = output.earlier_job(seed, settings | old, source.count) or (new, None)
        output.begin(manifest, kept)
        report(output.tally)
        goal = max(output.tally.rows, min(limit or source.count, source.count))
        if left := range(output.tally.rows, goal):
            manifest.warn_of_another_build(settings)
            for line in workers.lines(source, left, manifest.seed):
                output.append(line)
                report(output.tally)
    if output.tally.rows != min(goal, source.count):
        raise UmbelError(f"The output has {output.tally.rows} rows for {source.count}. Run again.")
    output.finish(is_complete=goal == source.count)
    return output.tally
