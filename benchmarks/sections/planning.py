"""The host's work to plan a step for the Triton kernels. It needs no GPU."""

import statistics
import time
from array import array
from typing import Any

import numpy as np

from benchmarks import provenance
from benchmarks.driver import Bench
from benchmarks.markdown import table

_SEQUENCES, _TOKENS, _PAGE, _RUNS, _TARGET_MS = 256, 2048, 16, 501, 0.5
_SHARED = {"Unrelated": 0, "Branches of one prompt of 1,536": 1536}


def measure(bench: Bench) -> dict[str, Any]:
    times = {name: _milliseconds(shared) for name, shared in _SHARED.items()}
    return {"machine": provenance.machine(bench.flags.threads), "milliseconds": times}


def _milliseconds(shared: int) -> float:
    from umbel.backends.cuda.planner import Planner
    from umbel.protocols import PageTables, Sequences

    # In no order, as in a pool that has been in use.
    pages = np.random.default_rng(0).permutation(_SEQUENCES * _TOKENS // _PAGE)
    pages = pages.reshape(_SEQUENCES, -1)
    pages[:, : shared // _PAGE] = pages[0, : shared // _PAGE]
    tables = PageTables.of([_TOKENS] * _SEQUENCES, [array("i", own) for own in pages.tolist()])
    sequences, rows = (
        Sequences.of([[0]] * _SEQUENCES, tables),
        np.arange(_SEQUENCES, dtype=np.int32),
    )
    planner, times = Planner(_PAGE, job_rows=8, spare_parts=8192), []  # as for Llama 8B
    for _ in range(_RUNS):
        start = time.perf_counter()
        planner.plan(sequences, _SEQUENCES, None, rows[:0], rows)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 3)


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [name, f"**{ms:.2f} ms**", f"{_TARGET_MS} ms"] for name, ms in data["milliseconds"].items()
    ]
    times = table(
        [f"{_SEQUENCES} sequences of {_TOKENS:,} tokens", "To plan a step", "Target"], rows
    )
    return {"planning": f"{times}\n\n{provenance.describe(data['machine'])}"}
