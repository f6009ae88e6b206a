"""Choosing from a whole row of logits in NumPy, for what the kernels' draw does not do."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.decoding import filters
from umbel.decoding.continuation import Continuation
from umbel.decoding.entmax import entmax
from umbel.decoding.filters import Kept, Scores
from umbel.errors import OptionError
from umbel.options import Options
from umbel.protocols import Candidate, Draw, Reading, Row

Ids: TypeAlias = NDArray[np.intp]

_HUGE = float(np.finfo(np.float32).max)


def needs_row(options: Options) -> bool:
    """Whether a draw has steps that only Python can take."""
    rare = "typical_p" in options.filters or options.entmax is not None
    return bool(options.processors) or (rare and options.effective_temperature > 0)


def edited(row: Row, draw: Draw, text: Continuation) -> tuple[Ids, Scores]:
    """The tokens that the edits and the processors leave, and their values."""
    values = row.astype(np.float64)
    ids = np.array(draw.penalised, np.intp)
    values[ids] *= np.where(values[ids] > 0, 1 / draw.penalty, draw.penalty)
    banned = values == -np.inf
    for token, amount in draw.bias:
        values[token] += amount
        banned[token] |= amount == -np.inf
    if draw.allowed is not None:
        bits = np.frombuffer(draw.allowed, np.uint8)
        banned |= np.unpackbits(bits, count=len(row), bitorder="little") == 0
    logits = np.where(banned, -np.inf, values.clip(-_HUGE, _HUGE)).astype(np.float32)
    for processor in text.task.options.processors:
        logits = _checked(processor([*text.task.prompt.tokens, *text.tokens], logits), len(row))
    ids = np.flatnonzero(~banned & (logits > -np.inf))  # a processor cannot lift a ban
    return ids, logits[ids].astype(np.float64)


def distribution(row: Row, draw: Draw, text: Continuation) -> tuple[Ids, Scores]:
    """The tokens that a draw above temperature 0 can give, and their log-probabilities."""
    options = text.task.options
    ids, scores = edited(row, draw, text)
    if len(ids) == 0:
        return ids, scores
    scores = (scores - scores.max()) / min(max(draw.temperature, 1 / _HUGE), _HUGE)
    steps: list[tuple[Callable[[Scores, Any], Kept], float, bool]] = [
        (filters.top_k, draw.top_k, 0 < draw.top_k < len(ids)),
        (filters.top_p, draw.top_p, draw.top_p < 1),
        (filters.min_p, draw.min_p, draw.min_p > 0),
        (filters.typical_p, options.typical_p, 0 < options.typical_p < 1),
    ]
    for keep, setting, on in steps:
        if on:
            kept = keep(scores, setting)
            ids, scores = ids[kept], scores[kept]
    if options.entmax is None:
        return ids, filters.log_softmax(scores)
    probabilities = entmax(scores, options.entmax)
    return ids[probabilities > 0], np.log(probabilities[probabilities > 0])


def best(ids: Ids, values: Scores, count: int, reading: Reading) -> list[Candidate]:
    """The highest values, and the lowest ids among equals."""
    assert reading.row is not None
    kept = np.flatnonzero(filters.top_k(values, count))
    order = kept[np.argsort(-values[kept], kind="stable")[:count]]
    logprobs = reading.row[ids[order]].astype(np.float64) - reading.log_normaliser
    return list(zip(ids[order].tolist(), values[order].tolist(), logprobs.tolist(), strict=True))


def _checked(result: object, size: int) -> Row:
    try:
        with np.errstate(over="ignore"):
            logits = np.array(result, np.float32)
    except (TypeError, ValueError):
        logits = np.empty(0, np.float32)
    if logits.shape != (size,) or not (logits < np.inf).all():
        raise OptionError(
            f"Each of the processors should return {size} logits, finite or -inf, but one gave "
            f"{type(result).__name__} of shape {logits.shape}, or NaN or +inf."
        )
    return logits
