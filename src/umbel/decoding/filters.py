"""Filters, as plain functions from scores to which of them stay.

Scores are finite logits over the temperature. The kernels have their own top-k, top-p and min-p;
these run when a row has to come to Python anyway.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Scores: TypeAlias = NDArray[np.float64]
Kept: TypeAlias = NDArray[np.bool_]


def log_softmax(scores: Scores) -> Scores:
    shifted: Scores = scores - scores.max()
    return shifted - float(np.log(np.exp(shifted).sum()))


def top_n_sigma(scores: Scores, n: float) -> Kept:
    """Within `n` standard deviations of the highest (Tang et al., 2024), at any temperature."""
    return scores >= float(scores.max() - n * scores.std())


def top_k(scores: Scores, k: int) -> Kept:
    """Ties at the cut stay."""
    return scores >= float(np.partition(scores, -k)[-k] if k < len(scores) else -np.inf)


def top_p(scores: Scores, mass: float) -> Kept:
    """The token that crosses `mass` stays. Of those tied with it, the lowest ids go first."""
    ranked = np.sort(scores)[::-1]
    last = int(np.searchsorted(np.exp(log_softmax(ranked)).cumsum()[:-1], mass))
    kept: Kept = scores > ranked[last]
    kept[np.flatnonzero(scores == ranked[last])[: last + 1 - kept.sum()]] = True
    return kept


def min_p(scores: Scores, share: float) -> Kept:
    return scores >= float(scores.max() + np.log(share))


def typical_p(scores: Scores, mass: float) -> Kept:
    """The tokens whose surprise is closest to the entropy (Meister et al., 2023)."""
    logprobs = log_softmax(scores)
    probabilities = np.exp(logprobs)
    distance: Scores = abs(logprobs - (probabilities * logprobs).sum())
    order = np.argsort(distance)
    last = np.searchsorted(probabilities[order].cumsum()[:-1], mass)
    return distance <= float(distance[order[last]])


def entmax(scores: Scores, alpha: float) -> Scores:
    """p = max(z - tau, 0) ** (1 / (alpha - 1)), for z = (alpha - 1) * scores, summing to 1."""
    power = 1 / (alpha - 1)
    gaps = (scores - scores.max()) / power + 1  # z - tau, from the lowest tau that can be right
    live = gaps[gaps > 0]
    # Newton's method on the gaps' norm. That is convex in tau, so no step overshoots.
    for _ in range(50):
        slopes = live ** (power - 1)
        total = (slopes * live).sum()
        if total - 1 < 1e-12:
            break
        step = (total - total ** (2 - alpha)) / slopes.sum()
        gaps -= step
        live = live[live > step] - step
    weights: Scores = np.maximum(gaps, 0) ** power
    return weights / float(weights.sum())
