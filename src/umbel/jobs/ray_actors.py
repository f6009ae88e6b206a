"""What runs in Ray's processes."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import umbel
from umbel.errors import CheckpointError
from umbel.jobs.answers import answers
from umbel.jobs.job import JobSpec, ThisProcess, this_process
from umbel.jobs.lines import to_line
from umbel.jobs.manifest import Manifest


class _Warnings:
    """They are sent back, since nobody reads a worker's stderr."""

    def __init__(self) -> None:
        self._messages: SimpleQueue[str] = SimpleQueue()
        show = warnings.showwarning

        def keep(message: Warning | str, category: type[Warning], *rest: Any) -> None:
            if category is umbel.UmbelWarning:
                self._messages.put(str(message))
            else:
                show(message, category, *rest)

        warnings.showwarning = keep  # type: ignore[assignment]

    def take(self) -> list[str]:
        taken = []
        with suppress(Empty):
            while True:
                taken.append(self._messages.get_nowait())
        return taken


def probe(work: JobSpec) -> tuple[dict[str, str], list[str]]:
    """Tries the job, and fills the node's cache before the actors race to."""
    heard = _Warnings()
    with this_process(work) as workers:
        return workers.fingerprint, heard.take()


class Worker:
    def __init__(self, work: JobSpec, seed: int, fingerprint: dict[str, str]) -> None:
        self._work, self._seed, self._heard = work, seed, _Warnings()
        self._model = umbel.load(work.model, **work.load)
        job, own = Manifest(seed, fingerprint), ThisProcess(self._model, work).fingerprint
        self._is_the_jobs = job.difference(seed, own) is None
        job.warn_of_another_build(own)

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        if not self._is_the_jobs:  # here, since Ray would retry a constructor
            raise CheckpointError(
                f"A worker found another model at {self._work.model} than the job began with. "
                "Give every node the same files, and leave them unchanged."
            )
        return {"answers": [self._answer(chunk) for chunk in batch["rows"].to_pylist()]}

    def _answer(self, chunk: bytes) -> bytes:
        work, rows = self._work, pickle.loads(chunk)
        records = answers(self._model, work.recipe, self._seed, rows, work.concurrency)
        return pickle.dumps((list(map(to_line, records)), self._heard.take()))


def datasource(chunks: Callable[[], Iterator[bytes]]) -> Any:
    """One read task, whose blocks Ray takes only as fast as the actors need them."""
    import pyarrow as pa
    from ray.data import Datasource, ReadTask
    from ray.data.block import BlockMetadata

    def blocks() -> Iterator[pa.Table]:
        return (pa.table({"rows": [chunk]}) for chunk in chunks())

    class Rows(Datasource):  # type: ignore[misc]
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
            unknown = BlockMetadata(
                num_rows=None, size_bytes=None, exec_stats=None, input_files=None
            )
            return [ReadTask(blocks, unknown)]

    return Rows()
