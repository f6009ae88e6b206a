"""How far quantised weights move the next-token distribution from float32's."""

from typing import Any

from benchmarks import divergence
from benchmarks.driver import Bench, reported
from benchmarks.engines import TITLES, Contender
from benchmarks.lineup import DTYPES
from benchmarks.markdown import figure, table
from benchmarks.workloads import SMALL

_REFERENCE = Contender("umbel", "float32")
_TARGETS = {
    Contender("umbel", "int8"): "at most 0.006",
    Contender("llama.cpp", "Q8_0"): "",
    Contender("umbel", "int4"): "at most 0.2, and Q4_0's",
    Contender("llama.cpp", "Q4_0"): "",
}
_WIDTHS = {"Q8_0": "int8", "Q4_0": "int4"}


def measure(bench: Bench) -> dict[str, Any]:
    engines, dtypes = bench.flags.engines or TITLES, bench.flags.dtypes or DTYPES
    entered = [
        contender
        for contender in _TARGETS
        if contender.engine in engines and _WIDTHS.get(contender.dtype, contender.dtype) in dtypes
    ]
    errors = divergence.measure(bench, SMALL, _REFERENCE, entered, bench.flags.windows)
    return errors | {"load": {dtype: _load_seconds(bench, dtype) for dtype in dtypes}}


def _load_seconds(bench: Bench, dtype: str) -> float | None:
    contender = Contender("umbel", dtype)
    with reported(contender):
        return bench.worker(contender, SMALL).load_seconds
    return None


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = []
    for contender, target in _TARGETS.items():
        if str(contender) in data["errors"]:
            error, agreement = data["errors"][str(contender)] or (None, None)
            name = f"{TITLES[contender.engine]} {contender.dtype}"
            rows.append([name, figure(error, "{:.4f}"), target, figure(agreement, "{:.1%}")])
    loads = [figure(seconds, "{:.2f} s") for seconds in data["load"].values()]
    return {
        "quantisation": table(
            ["Weights", f"Mean {divergence.describe(data)}", "Target", "Same top token"], rows
        ),
        "load": table(["", *data["load"]], [["`umbel.load`", *loads]]),
    }
