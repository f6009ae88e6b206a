"""How far quantised weights move the next-token distribution from float32's."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import probes
from benchmarks.driver import Bench, reported
from benchmarks.engines import TITLES, Contender
from benchmarks.install import SetUpError, log
from benchmarks.lineup import DTYPES
from benchmarks.markdown import figure, table
from benchmarks.workloads import SMALL

_GPL = Path("/usr/share/common-licenses/GPL-3")  # on Debian and Ubuntu
_WINDOW = 512
_REFERENCE = Contender("umbel", "float32")
_TARGETS = {
    Contender("umbel", "int8"): "at most 0.006",
    Contender("llama.cpp", "Q8_0"): "",
    Contender("umbel", "int4"): "at most 0.2, and Q4_0's",
    Contender("llama.cpp", "Q4_0"): "",
}
_WIDTHS = {"Q8_0": "int8", "Q4_0": "int4"}


def measure(bench: Bench) -> dict[str, Any]:
    text = bench.flags.text or _GPL
    try:
        tokens = bench.corpus(SMALL).encode(text.read_text("utf-8"))
    except (OSError, UnicodeError) as error:
        raise SetUpError(f"Cannot read {text} ({error}). Name a text with --text.") from None
    starts = range(0, len(tokens) - _WINDOW + 1, _WINDOW)[: bench.flags.windows]
    if not starts:
        raise SetUpError(f"{text} has fewer than {_WINDOW} tokens")
    engines, dtypes = bench.flags.engines or TITLES, bench.flags.dtypes or DTYPES
    errors: dict[Contender, list[tuple[float, float]]] = {
        contender: []
        for contender in _TARGETS
        if contender.engine in engines and _WIDTHS.get(contender.dtype, contender.dtype) in dtypes
    }
    for done, start in enumerate(starts):
        log(f"window {done + 1} of {len(starts)}")
        window = tokens[start : start + _WINDOW]
        truth = _log_softmax(bench.worker(_REFERENCE, SMALL).call(probes.logits, window))
        weights = np.exp(truth)
        for contender in [c for c, each in errors.items() if len(each) == done]:
            with reported(contender):
                guess = _log_softmax(bench.worker(contender, SMALL).call(probes.logits, window))
                divergence = np.vecdot(weights, truth - guess).mean()
                agreement = (truth.argmax(axis=1) == guess.argmax(axis=1)).mean()
                errors[contender].append((divergence, agreement))
    return {
        "text": text.name,
        "windows": len(starts),
        "errors": {
            str(contender): np.mean(each, axis=0).tolist() if len(each) == len(starts) else None
            for contender, each in errors.items()
        },
        "load": {dtype: _load_seconds(bench, dtype) for dtype in dtypes},
    }


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In place, since a window's logits take 100 MB."""
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


def _load_seconds(bench: Bench, dtype: str) -> float | None:
    contender = Contender("umbel", dtype)
    with reported(contender):
        return bench.worker(contender, SMALL).load_seconds
    return None


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = []
    for contender, target in _TARGETS.items():
        if str(contender) in data["errors"]:
            divergence, agreement = data["errors"][str(contender)] or (None, None)
            name = f"{TITLES[contender.engine]} {contender.dtype}"
            rows.append([name, figure(divergence, "{:.4f}"), target, figure(agreement, "{:.1%}")])
    over = f"{data['windows']} windows of {_WINDOW} tokens of {data['text']}"
    loads = [figure(seconds, "{:.2f} s") for seconds in data["load"].values()]
    return {
        "quantisation": table(
            ["Weights", f"Mean KL divergence, {over}", "Target", "Same top token"], rows
        ),
        "load": table(["", *data["load"]], [["`umbel.load`", *loads]]),
    }
