"""Alpha-entmax (Peters et al., 2019): a softmax that gives unlikely tokens exactly nothing."""

import numpy as np

from umbel.decoding.filters import Scores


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
