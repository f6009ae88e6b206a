"""What a job would send to the model, found with its tokenizer and without its weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from umbel.api.continuations import scoring_tasks
from umbel.api.preparation import Preparer
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.decoding.scoring import Given
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.jobs.answers import ROW_ERRORS
from umbel.jobs.job import JobSpec
from umbel.jobs.reading.rows import RowData, Unreadable
from umbel.jobs.recipe import Recipe
from umbel.openai_api.fields import as_overflow
from umbel.options import LoadOptions

_SHOWN = 3  # prompts


class SeenPrompt(NamedTuple):
    row: int
    tokens: int
    text: str
    labels: list[str]


@dataclass
class SomeRows:
    """How many rows are of one kind, and what is the matter with the first."""

    count: int = 0
    first: str = ""

    def add(self, row: int, reason: str) -> None:
        self.count += 1
        self.first = self.first or f"Row {row}: {reason}"


@dataclass
class Preview:
    rows: int = 0
    first: list[SeenPrompt] = field(default_factory=list)
    tokens: int = 0  # in the prompts that fit
    longest: int = 0
    too_long: SomeRows = field(default_factory=SomeRows)
    failing: SomeRows = field(default_factory=SomeRows)  # for any other reason
    sliding: SomeRows = field(default_factory=SomeRows)
    cramped: SomeRows = field(default_factory=SomeRows)

    def add(self, row: int, work: list[tuple[Task, list[Given]]]) -> None:
        for task, labels in work:
            tokens, tokenizer = task.prompt.given, task.tokenizer
            self.tokens, self.longest = self.tokens + len(tokens), max(self.longest, len(tokens))
            if len(self.first) < _SHOWN:
                spelt = (b"".join(map(tokenizer.token_bytes, label.tokens)) for label in labels)
                texts = [text.decode(errors="replace") for text in spelt]
                self.first.append(SeenPrompt(row, len(tokens), tokenizer.decode(tokens), texts))
        task, labels = max(work, key=lambda each: len(each[0].prompt.tokens))
        length, context = len(task.prompt.tokens), task.window.length
        reason = f"The prompt has {length} tokens, and the context holds {context}."
        if length > context:
            self.sliding.add(row, reason)
        elif not labels and task.max_tokens < (task.options.max_tokens or 0):
            self.cramped.add(row, reason)


def preview(work: JobSpec, rows: Iterable[tuple[int, RowData]]) -> Preview:
    preparer, found = _preparer(work), Preview()
    for number, fields in rows:
        found.rows += 1
        try:
            if isinstance(fields, Unreadable):
                raise OptionError(fields.reason)
            found.add(number, _prepared(preparer, work.recipe, fields))
        except ROW_ERRORS as error:
            (found.too_long if as_overflow(str(error)) else found.failing).add(number, str(error))
    return found


def _preparer(work: JobSpec) -> Preparer:
    settings = LoadOptions.parse(work.load)
    checkpoint = open_checkpoint(work.model, settings)
    preparer = Preparer(checkpoint)
    for name, source in (settings.lora or {}).items():  # each may have its own chat template
        if isinstance(checkpoint.saved.config, FallbackConfig):
            raise OptionError(
                f"The adapter {name!r} cannot be loaded, since the model runs through "
                "transformers. Merge one as the model loads, with adapter=."
            )
        preparer.adapters.add(name, preparer.adapters.read(source, name, lambda _: (None, 0)))
    return preparer


def _prepared(
    preparer: Preparer, recipe: Recipe, fields: dict[str, Any]
) -> list[tuple[Task, list[Given]]]:
    """All that the model does with a row before the engine gets it."""
    request, labels = recipe.request(fields), recipe.labels_of(fields)
    method = "score" if labels else "generate"
    call = preparer.call(method, request.prompts, request.options, lambda prompt: prompt)
    if labels:
        return scoring_tasks(preparer, call, labels)
    return [(task, []) for task in preparer.tasks(call)]
