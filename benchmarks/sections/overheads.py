"""The time to start, the memory beside the weights, and the time spent in Python."""

import statistics
from typing import Any

from benchmarks import probes
from benchmarks.driver import Bench
from benchmarks.engines import TITLES, Contender
from benchmarks.markdown import figure, table
from benchmarks.worker import peak_memory
from benchmarks.workloads import SMALL, WORKLOADS, Workload

_UMBEL = Contender("umbel", "bfloat16")
_STARTERS = _UMBEL, Contender("llama.cpp", "bf16"), Contender("transformers", "bfloat16")
_FIRST_TOKENS = Workload((8,), 16)
_MEMORY_TARGETS = {"single": 200, "branch": 300}  # MiB


def measure(bench: Bench) -> dict[str, Any]:
    runs, single = bench.flags.runs or 3, WORKLOADS["single"]
    worker = bench.worker(_UMBEL, SMALL)
    worker.time(single.shortened(), bench.prompts(single.shortened()))
    times = [worker.call(probes.split_time, single, bench.prompts(single), {}) for _ in range(runs)]
    starts = bench.flags.runs or 9  # a second is easily disturbed
    return {
        "start": bench.start_seconds(_STARTERS, _FIRST_TOKENS, starts),
        "memory": {name: _memory(bench, WORKLOADS[name]) for name in _MEMORY_TARGETS},
        "python": statistics.median(python / whole for whole, python, _ in times),
    }


def _memory(bench: Bench, workload: Workload) -> float:
    with bench.start(_UMBEL, workload.model) as worker:  # a peak never comes down
        worker.time(workload, bench.prompts(workload))
        return (worker.call(peak_memory) - worker.call(probes.info)["weight_bytes"]) / 2**20


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    start = data["start"]
    rows = [
        [f"Process start to 16 tokens, {TITLES[engine]}", figure(start.get(engine), "{:.2f} s"), ""]
        for engine, *_ in _STARTERS
    ]
    if {"umbel", "transformers"} <= start.keys():
        share = start["umbel"] / start["transformers"]
        rows.append(["Umbel's start as a share of transformers'", f"{share:.0%}", "at most 20%"])
    for name, target in _MEMORY_TARGETS.items():
        used = f"{data['memory'][name]:.0f} MiB"
        rows.append([f"Peak memory above the weights, {name}", used, f"under {target} MiB"])
    rows.append(["Python's share of the time, single", f"{data['python']:.1%}", "under 5%"])
    return {"overheads": table(["Overhead", "Measured", "Target"], rows)}
