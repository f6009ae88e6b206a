"""This tree beside the last release: the engine's own time for a token, and the main workloads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import install, probes, provenance, tiny
from benchmarks.driver import Bench, Worker
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.sections.table import SMALL_TARGETS
from benchmarks.workloads import TINY, WORKLOADS, Workload

_ENGINES = "umbel_release", "umbel"
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "no_repeat_ngram": 3}


def _samples(prompt: int, tokens: int = 128) -> Workload:
    return Workload((prompt,), tokens, samples=256, model=TINY)


# Each with more options, and the most that its time may be as a share of the release's.
_CROWDS: dict[str, tuple[Workload, dict[str, Any], str]] = {
    "256 samples of a 1,024-token prompt": (_samples(1024), {}, "40%"),
    "256 prompts of 32 tokens, greedy": (Workload((32,) * 256, 128, model=TINY), {}, "40%"),
    "256 samples of a 128-token prompt": (_samples(128), {}, ""),
    "256 samples of an 8,192-token prompt": (_samples(8192), {}, ""),
    "256 samples of a 128-token prompt, with penalties": (_samples(128), _PENALTIES, ""),
    "256 samples of an 8,192-token prompt, with penalties": (_samples(8192), _PENALTIES, ""),
}


def measure(bench: Bench) -> dict[str, Any]:
    runs, rng = bench.flags.runs or 7, np.random.default_rng(0)
    crowds, main = {}, []
    for name, (workload, options, _) in _CROWDS.items():
        log(name)

        def for_a_token(worker: Worker, workload=workload, options=options) -> list[float]:
            prompts = [
                rng.integers(0, tiny.VOCABULARY, n).tolist() for n in workload.prompt_lengths
            ]
            whole, _, python = worker.call(probes.split_time, workload, prompts, options)
            return [1e6 * each / sum(workload.output_lengths) for each in (whole, python)]

        # The release takes minutes for one run with penalties and a long prompt.
        counts = min(runs, 1 if options else 5), runs
        crowds[name] = _in_turn(bench, "float32", TINY, for_a_token, counts)
    for name, dtype in SMALL_TARGETS:
        log(f"{name}, {dtype}")

        def whole(worker: Worker, workload=WORKLOADS[name]) -> list[float]:
            worker.time(workload.shortened(), bench.prompts(workload.shortened()))
            return [worker.time(workload, bench.prompts(workload))]

        times = _in_turn(bench, dtype, WORKLOADS[name].model, whole, (runs, runs))
        main.append([name, dtype, *(seconds for (seconds,) in times)])
    machine = provenance.machine(bench.flags.threads)
    return {"release": install.RELEASE, "machine": machine, "crowds": crowds, "main": main}


def _in_turn(
    bench: Bench,
    dtype: str,
    model: str,
    run: Callable[[Worker], list[float]],
    counts: tuple[int, int],
) -> list[list[float]]:
    """The release's and this tree's fastest run: a neighbour on the machine only ever adds time."""
    results: dict[str, list[list[float]]] = {engine: [] for engine in _ENGINES}
    for turn in range(max(counts)):
        for engine, count in zip(_ENGINES, counts, strict=True):
            if turn < count:
                results[engine].append(run(bench.worker(Contender(engine, dtype), model)))
    bench.close()
    return [[round(value, 4) for value in min(each)] for each in results.values()]


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    release, crowds = f"`{data['release']}`", []
    for name, (theirs, ours) in data["crowds"].items():
        times = (f"{whole:.1f} µs ({python:.1f})" for whole, python in (theirs, ours))
        crowds.append([name, *times, f"**{ours[0] / theirs[0]:.0%}**", _CROWDS[name][2]])
    main = [
        [name, dtype, f"{theirs:.2f} s", f"{ours:.2f} s", f"**{ours / theirs:.0%}**"]
        for name, dtype, theirs, ours in data["main"]
    ]
    return {
        "release-machine": provenance.describe(data["machine"]),
        "crowds": table(["For each token (in Python)", release, "Now", "Share", "At most"], crowds),
        "release": table(["Workload", "Weights", release, "Now", "Share"], main),
    }
