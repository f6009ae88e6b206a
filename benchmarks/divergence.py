"""How far engines' next-token distributions are from a reference's, over windows of a text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import probes
from benchmarks.driver import Bench, reported
from benchmarks.engines import Contender
from benchmarks.install import SetUpError, log

WINDOW = 512
_GPL = Path("/usr/share/common-licenses/GPL-3")  # on Debian and Ubuntu


def measure(
    bench: Bench,
    model: str,
    reference: Contender,
    contenders: Iterable[Contender],
    windows: int | None,
) -> dict[str, Any]:
    """Its "errors" are each contender's mean KL divergence, and how often the top token agrees."""
    text = bench.flags.text or _GPL
    try:
        tokens = bench.corpus(model).encode(text.read_text("utf-8"))
    except (OSError, UnicodeError) as error:
        raise SetUpError(f"Cannot read {text} ({error}). Name a text with --text.") from None
    starts = range(0, len(tokens) - WINDOW + 1, WINDOW)[:windows]
    if not starts:
        raise SetUpError(f"{text} has fewer than {WINDOW} tokens")
    errors: dict[Contender, list[tuple[float, float]]] = {each: [] for each in contenders}
    for done, start in enumerate(starts):
        log(f"window {done + 1} of {len(starts)}")
        window = tokens[start : start + WINDOW]
        truth = _log_softmax(bench.worker(reference, model).call(probes.logits, window))
        weights = np.exp(truth)
        for contender in [c for c, each in errors.items() if len(each) == done]:
            with reported(contender):
                guess = _log_softmax(bench.worker(contender, model).call(probes.logits, window))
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
    }


def describe(data: dict[str, Any]) -> str:
    return f"KL divergence, {data['windows']} windows of {WINDOW} tokens of {data['text']}"


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In place, since a window's logits take 100 MB."""
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits
