"""The tests and the races. Every wait has a deadline, and every result is written as it comes."""

import itertools
import json
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.driver import Worker
from benchmarks.engines import Contender
from benchmarks.gpu_check import probes, report
from benchmarks.gpu_check.processes import run_until
from benchmarks.gpu_check.report import COMPILED, EAGER, NOT_RUN, UMBEL
from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.install import log
from benchmarks.worker import EngineError, OutOfTime
from benchmarks.workloads import Workload

_BESIDE_WEIGHTS = 3 << 30  # of a process on the card: its context, cache and work
_WARM_UP_ENDS = 0.55  # as shares of the whole time
_LONGEST_TURN = 0.2
_RUNS = 3


class Plan(NamedTuple):
    device: str
    dtype: str
    entrants: Sequence[tuple[str, str]]  # shape and engine; those that matter most come first
    workloads: dict[str, Workload]
    seeded: tuple[int, int]  # the prompt's length, and the new tokens
    tests: Sequence[str]  # pytest's arguments
    seconds: float


class Session:
    def __init__(self, plan: Plan, began: float, models: Path, out: Path, **facts: Any) -> None:
        self._plan, self._began, self._models, self._out = plan, began, models, out
        self._workers: dict[tuple[str, str], Worker] = {}
        self._warm: set[tuple[str, str, str]] = set()
        self._first_tokens, self._lock = itertools.count(10), threading.Lock()
        runs: dict[str, Any] = {}
        for shape, engine in plan.entrants:
            names = ["info", *plan.workloads, "seeded"] if engine == UMBEL else plan.workloads
            runs.setdefault(shape, {})[engine] = dict.fromkeys(names, NOT_RUN)
        self.figures = facts | {
            "seconds": 0,
            "device": plan.device,
            "dtype": plan.dtype,
            "workloads": {name: each._asdict() for name, each in plan.workloads.items()},
            "tests": {"passed": False, "summary": NOT_RUN},
            "runs": runs,
        }

    def run(self) -> None:
        """Loading and compiling take most of the time, so the engines do that side by side, with
        the tests. Then each is timed alone, while the others are suspended."""
        plan, room = self._plan, 0.7 * self.figures["card"]["free_bytes"]
        early = []
        for entrant in plan.entrants:
            if (need := SHAPES[entrant[0]].bytes + _BESIDE_WEIGHTS) <= room:
                early.append(entrant)
                room -= need
        self._write()
        pool = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 2 // 3, 2))
        try:
            deadline = self._began + _WARM_UP_ENDS * plan.seconds
            started = [pool.submit(self._warm_up, *entrant, deadline) for entrant in early]
            self._test(deadline)
            for future in started:
                future.result()
            for entrant in sorted(plan.entrants, key=lambda each: each not in early):
                longest = time.monotonic() + _LONGEST_TURN * plan.seconds
                self._take_turn(*entrant, min(longest, self._began + plan.seconds))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in list(self._workers.values()):
                worker.close()

    def _test(self, deadline: float) -> None:
        count = min(len(os.sched_getaffinity(0)) // 4, 4)
        spread = ["--numprocesses", str(count)] if count > 1 and find_spec("xdist") else []
        pytest = sys.executable, "-m", "pytest", "-v", "--color=no", *spread
        status, output = run_until(deadline, *pytest, *self._plan.tests)
        (self._out / "tests.log").write_text(output)
        self.figures["tests"] = {"passed": status == 0, "summary": _summary(status, output)}
        log(f"Tests: {self.figures['tests']['summary']}")
        self._write()

    def _warm_up(self, shape: str, engine: str, deadline: float) -> None:
        with suppress(EngineError, OutOfTime):  # its turn tries again, and tells
            for name in self._plan.workloads:
                self._warmed(shape, engine, name, deadline)

    def _take_turn(self, shape: str, engine: str, deadline: float) -> None:
        results = self.figures["runs"][shape][engine]
        fits = SHAPES[shape].bytes + _BESIDE_WEIGHTS <= self.figures["card"]["free_bytes"]
        for name in results:
            try:
                found = self._measure(shape, engine, name, deadline) if fits else "too large"
            except OutOfTime:
                found = "out of time"
            except EngineError as error:
                found = f"failed ({' '.join(str(error).split())[:300]})"
            results[name] = found
            log(f"{shape}, {engine}, {name}: {found}")
            self._write()
        if worker := self._workers.pop((shape, engine), None):
            worker.close()

    def _measure(self, shape: str, engine: str, name: str, deadline: float) -> object:
        if name in self._plan.workloads:
            self._warmed(shape, engine, name, deadline)
            return [round(self._time(shape, engine, name, deadline), 5) for _ in range(_RUNS)]
        probe = (
            (probes.kernels,) if name == "info" else (probes.distinct_results, *self._plan.seeded)
        )
        return self._worker(shape, engine, deadline).call(*probe, limit=_left(deadline))

    def _warmed(self, shape: str, engine: str, name: str, deadline: float) -> None:
        """With the whole workload, since compiling needs every shape that a timed run will meet."""
        self._worker(shape, engine, deadline)
        if (shape, engine, name) not in self._warm:
            self._time(shape, engine, name, deadline)
            self._warm.add((shape, engine, name))

    def _time(self, shape: str, engine: str, name: str, deadline: float) -> float:
        workload, size = self._plan.workloads[name], SHAPES[shape].vocabulary
        # No two prompts start alike, so no prefix cache can help.
        prompts = [
            [next(self._first_tokens), *random.choices(range(10, size), k=length - 1)]
            for length in workload.prompt_lengths
        ]
        return self._workers[shape, engine].time(workload, prompts, _left(deadline))

    def _worker(self, shape: str, engine: str, deadline: float) -> Worker:
        key, device, dtype = (shape, engine), self._plan.device, self._plan.dtype
        if key not in self._workers or not self._workers[key].alive:
            self._warm.difference_update((*key, name) for name in self._plan.workloads)
            contender = {
                UMBEL: Contender("umbel_torch", dtype, device),
                EAGER: Contender("transformers", dtype, device),
                COMPILED: Contender("transformers", dtype, f"{device} compiled"),
            }[engine]
            self._workers[key] = Worker(contender, str(self._models / shape), 1, _left(deadline))
        return self._workers[key]

    def _write(self) -> None:
        with self._lock:
            self.figures["seconds"] = round(time.monotonic() - self._began)
            texts = json.dumps(self.figures, indent=1), report.render(self.figures)
            for name, text in zip(("figures.json", "report.md"), texts, strict=True):
                (unfinished := self._out / f"{name}.partial").write_text(text)
                unfinished.replace(self._out / name)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise OutOfTime
    return seconds


def _summary(status: int | None, output: str) -> str:
    """From each test's own line, since a run that was stopped prints no totals."""
    lines = output.partition("short test summary")[0]
    counts = Counter(re.findall(r" (PASSED|FAILED|ERROR|SKIPPED) ", lines))
    tally = ", ".join(f"{count} {word.lower()}" for word, count in counts.items()) or "none ran"
    if status == 0:
        return tally
    return f"{tally}; {'out of time' if status is None else f'pytest ended with status {status}'}"
