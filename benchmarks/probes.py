"""Measurements that run inside a worker. All but `logits` need Umbel's."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from benchmarks.workloads import Prompts, Workload

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from benchmarks.engines.llama_cpp import Engine as LlamaCpp
    from benchmarks.engines.umbel import Engine as Umbel


def logits(engine: "Umbel | LlamaCpp", tokens: list[int]) -> "NDArray[np.float32]":
    return engine.logits(tokens)


def info(engine: "Umbel") -> dict[str, Any]:
    return asdict(engine.lm.info)


def load_again(engine: "Umbel", options: dict[str, Any]) -> None:
    import umbel

    given = engine.lm.info
    engine.lm.close()
    engine.lm = umbel.load(given.source, dtype=given.dtype, threads=given.threads, **options)


def instruction_sets(_: "Umbel") -> list[str]:
    from umbel.backends.native import _kernels

    return _kernels.instruction_sets()


def generate(
    engine: "Umbel", prompt: Any, options: dict[str, Any]
) -> tuple[float, list[list[tuple[int, float]]]]:
    """The seconds that a call takes, and each completion's tokens with their log-probabilities."""
    start = time.perf_counter()
    generation = engine.lm.generate(prompt, **options)
    seconds = time.perf_counter() - start
    return seconds, [list(zip(c.tokens, c.logprobs, strict=True)) for c in generation.completions]


def encode(engine: "Umbel", prompt: Any, options: dict[str, Any]) -> list[int]:
    return engine.lm.encode(prompt, **options)


def split_time(
    engine: "Umbel", workload: Workload, prompts: Prompts, options: dict[str, Any]
) -> tuple[float, float, float]:
    """A call's seconds: all, those outside the kernels, and those of them after the first token."""
    from unittest.mock import patch  # imports asyncio, which no other probe should pay for

    from umbel.backends.native import _kernels

    inside, firsts = 0.0, {}  # by kernel: the seconds outside them all, as it was first called

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            firsts.setdefault(function, start - began - inside)
            result = function(*arguments, **keywords)
            inside += time.perf_counter() - start
            return result

        return wrapper

    run = engine.prepare(workload, **options)
    sampler = "sample" if hasattr(_kernels, "sample") else "choose"  # in the release
    with (
        patch.object(_kernels.Program, "run", clocked(_kernels.Program.run)),
        patch.object(_kernels, sampler, clocked(getattr(_kernels, sampler))),
    ):
        began = time.perf_counter()
        lengths = run(prompts)
        seconds = time.perf_counter() - began
    if lengths != workload.output_lengths:
        raise RuntimeError(f"it made {lengths} tokens in place of {workload.output_lengths}")
    return seconds, seconds - inside, seconds - inside - firsts[getattr(_kernels, sampler)]


def profile(engine: "Umbel", workload: Workload, prompts: Prompts) -> dict[str, float]:
    """A call's seconds, by kind of operation. "python" is all that is outside the kernels."""
    from unittest.mock import patch

    from umbel.backends.native import _kernels

    seconds: dict[str, float] = Counter()
    replay, choose = _kernels.Program.run, _kernels.sample

    def run(program: _kernels.Program, *arguments: Any, **keywords: Any) -> None:
        program.profile = {}
        replay(program, *arguments, **keywords)
        seconds.update(program.profile)
        program.profile = None

    def sample(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        results = choose(*arguments, **keywords)
        seconds["sample"] += time.perf_counter() - start
        return results

    call = engine.prepare(workload)
    with patch.object(_kernels.Program, "run", run), patch.object(_kernels, "sample", sample):
        start = time.perf_counter()
        call(prompts)
        total = time.perf_counter() - start
    return {**seconds, "python": total - sum(seconds.values())}
