"""The workers as the driver sees them."""

import compileall
import signal
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from multiprocessing import Pipe
from typing import Any, Self, TypeVar

from benchmarks import install, worker
from benchmarks.corpus import Corpus
from benchmarks.engines import PACKAGES, Contender
from benchmarks.install import log
from benchmarks.worker import EngineError, OutOfTime
from benchmarks.workloads import Prompts, Workload

Reply = TypeVar("Reply")

_SERVE = "from benchmarks.worker import serve; serve()"  # -m would define its errors twice
_GRACE = 1.0  # seconds for a worker that is out of time to stop by itself, and keep its model


class Worker:
    """An engine in a process of its own, suspended between calls so that no thread spins."""

    def __init__(
        self, contender: Contender, model: str, threads: int, limit: float | None = None
    ) -> None:
        """Raises OutOfTime if loading takes over `limit` seconds."""
        try:
            python, source = install.python(contender.engine), install.source(contender, model)
        except install.SetUpError as error:
            raise EngineError(str(error)) from None
        self._pipe, theirs = Pipe()
        self.born = time.perf_counter()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-c", _SERVE, str(theirs.fileno())],
                cwd=install.ROOT,
                env=install.variables(HF_HUB_OFFLINE="1"),
                pass_fds=[theirs.fileno()],
                stdout=sys.stderr,
                process_group=0,  # the kernel hangs up on a suspended group whose parent dies
            )
        try:
            self.load_seconds: float = self._exchange((source, contender, threads), limit)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self, function: Callable[..., Reply], *arguments: Any, limit: float | None = None
    ) -> Reply:
        """`function(engine, *arguments)` in the worker. Raises OutOfTime after `limit` seconds."""
        return self._exchange((function, arguments, limit), limit and limit + _GRACE)

    def time(self, workload: Workload, prompts: Prompts, limit: float | None = None) -> float:
        seconds, lengths = self.call(worker.timed, workload, prompts, limit=limit)
        if lengths != workload.output_lengths:
            raise EngineError(f"it made {lengths} tokens in place of {workload.output_lengths}")
        return seconds

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, message: object, deadline: float | None) -> Any:
        self._process.send_signal(signal.SIGCONT)
        try:
            self._pipe.send(message)
            if not self._pipe.poll(deadline):
                self.close()  # no signal handler runs during a native call
                raise OutOfTime
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise EngineError(f"its process ended with status {self._process.wait()}") from None
        self._process.send_signal(signal.SIGSTOP)
        if isinstance(reply, BaseException):
            raise reply
        return reply


class Bench:
    """What a section measures with: the flags, fresh prompts, and workers that stay loaded."""

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.corpus = cache(Corpus)
        self.versions: dict[str, str] = {}  # of the engines that have run
        self._workers: dict[tuple[Contender, str], Worker] = {}

    def start(self, contender: Contender, model: str) -> Worker:
        """A fresh process, for the caller to close."""
        started, packages = Worker(contender, model, self.flags.threads), PACKAGES[contender.engine]
        if packages[0] not in self.versions:
            self.versions |= started.call(worker.versions, packages)
        return started

    def worker(self, contender: Contender, model: str) -> Worker:
        key = contender, model
        if key not in self._workers or not self._workers[key].alive:
            self._workers[key] = self.start(contender, model)
        return self._workers[key]

    def start_seconds(
        self, contenders: Sequence[Contender], workload: Workload, runs: int
    ) -> dict[str, float]:
        """By engine, the median time from the start of a process to the end of the workload."""
        # pip has done this for the peers, but not for an editable install.
        compileall.compile_dir(install.ROOT / "src/umbel", quiet=1)
        seconds: dict[str, list[float]] = {each.engine: [] for each in contenders}
        for _ in range(runs + 1):
            prompts = self.prompts(workload)
            for contender in contenders:
                with reported(contender), self.start(contender, workload.model) as started:
                    started.time(workload, prompts)
                    seconds[contender.engine].append(time.perf_counter() - started.born)
        # The first start brings the files into memory.
        return {engine: statistics.median(each[1:]) for engine, each in seconds.items() if each[1:]}

    def prompts(self, workload: Workload) -> Prompts:
        return self.corpus(workload.model).cut(workload)

    def close(self) -> None:
        """End the workers that stayed loaded. Any that is asked for again starts afresh."""
        while self._workers:
            self._workers.popitem()[1].close()


@contextmanager
def reported(subject: object) -> Iterator[None]:
    """Tell of an engine's failure, and go on after the block."""
    try:
        yield
    except EngineError as error:
        log(f"  {subject} failed: {error}")
