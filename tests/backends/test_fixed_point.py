"""bfloat16 as 16-bit integers: what that loses, and that its sums cannot overflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from tests.support.rig import FIXED_POINT, Rig, as_held, as_multiplied, rounded
from umbel.backends.native import _kernels
from umbel.model.ops import AttentionSpec

RUN = 256
pytestmark = pytest.mark.parametrize(
    "isa", [isa for isa in _kernels.instruction_sets() if isa in FIXED_POINT]
)


def run_lengths(x):
    """For each term, the Euclidean length of its run."""
    runs = np.split(np.float64(x), range(RUN, x.shape[1], RUN), axis=1)
    return np.hstack([np.linalg.norm(run, axis=1, keepdims=True) + 0 * run for run in runs])


def multiplied(isa, x, weights):
    rig = Rig(isa, {"w": np.float32(weights)}, "bfloat16")
    return rig.rows(rig.ops.linear(rig.feed(x), rig.linear("w")), range(len(x)))


def spread(rng, width):
    """Rows of every size, some with outliers."""
    rows = np.vstack([rng.normal(size=(61, width)), rng.standard_t(1, size=(61, width))])
    return np.float32(rows * np.tile(np.logspace(-30, 30, 61), 2)[:, None])


@pytest.mark.parametrize("width", [1, 7, 255, 256, 257, 600])
def test_only_small_weights_lose_bits(isa, rng, width):
    weights = rounded(spread(rng, width), "bfloat16")
    held, lengths = as_held(isa, "bfloat16", weights), run_lengths(weights)
    assert (abs(held - weights) <= lengths * 2.0**-15).all()
    large = abs(weights) >= lengths * 2.0**-7
    assert_array_equal(held[large], weights[large])


@pytest.mark.parametrize("width", [1, 7, 255, 256, 257, 600])
def test_inputs_are_rounded_to_half_a_step(isa, rng, width):
    x = spread(rng, width)
    assert (abs(as_multiplied(isa, "bfloat16", x) - x) <= run_lengths(x) / 65000).all()


@pytest.mark.parametrize("tails", [2, 100])
def test_a_product_is_closer_than_one_of_bfloat16s(isa, rng, tails):
    x = np.float32(rng.standard_t(tails, size=(50, 1000)))
    weights = np.float64(rounded(rng.standard_t(tails, size=(70, 1000)), "bfloat16"))
    exact = x @ weights.T
    ours, theirs = multiplied(isa, x, weights), rounded(x, "bfloat16") @ weights.T
    assert np.linalg.norm(ours - exact) < np.linalg.norm(theirs - exact) / 5


def test_parallel_vectors_do_not_overflow(isa, rng):
    """Their dot product is as large as it can be. The sizes sweep over a scale's whole octave."""
    shapes = [np.ones(RUN), np.eye(RUN)[5], np.eye(RUN)[:4].sum(0), rng.normal(size=RUN)]
    sizes = np.arange(128, 256)[:, None] * [[1, -1]]
    for shape in shapes:
        weights = rounded(sizes.reshape(-1, 1) * shape, "bfloat16")
        x = np.float32([shape, -shape])
        assert_allclose(multiplied(isa, x, weights), np.float64(x) @ weights.T, rtol=3e-4)


def test_zeros_and_the_ends_of_the_range(isa):
    x = np.float32([[0, 0], [3e38, -1e38], [1e-44, 0]])
    y = multiplied(isa, x, [[0, 0], [2.0**-20, 2.0**-20]])
    assert_allclose(y, [[0, 0], [0, 2e38 * 2.0**-20], [0, 0]], rtol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_is_not_hidden(isa, bad):
    x, weights = np.ones((3, 300), np.float32), np.ones((4, 300), np.float32)
    x[1, 290] = weights[2, 5] = bad
    spoilt = np.isnan(multiplied(isa, x, weights))
    assert_array_equal(spoilt, np.logical_or.outer([0, 1, 0], [0, 0, 1, 0]))


@pytest.mark.parametrize("offset", [0, 100])
def test_the_cache_is_closer_than_one_of_bfloat16s(isa, rng, offset):
    """Some models' keys share a large offset, which the softmax cancels and rounding does not."""
    q, k, v = np.float32(rng.normal(size=(3, 100, 64)))
    k[:, :8] += offset

    def attend(keys, values):
        scores = np.where(np.tri(100), np.float64(q) @ keys.T / 8, -np.inf)
        return softmax(scores, -1) @ values

    rig = Rig(isa, {}, "bfloat16", kv=(1, 64))
    rig.ops.store(rig.feed(k), rig.feed(v), rig.cache)
    out = rig.ops.attention(rig.feed(q), AttentionSpec(rig.cache, 1 / 8))
    ours, exact = rig.run(out, [(list(range(100)), 0, [0, 1, 2, 3])]), attend(k, v)
    theirs = attend(rounded(k, "bfloat16"), rounded(v, "bfloat16"))
    assert np.linalg.norm(ours - exact) < np.linalg.norm(theirs - exact) / 8
