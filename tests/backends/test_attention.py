"""Paged attention against NumPy, and its bits under every way of batching."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import softmax

from tests.support.rig import BFLOAT16_DOT, FIXED_POINT, PAGE, Rig, rounded
from umbel.model.ops import AttentionSpec

TOKENS = 150
POISON = TOKENS  # a token whose keys and values are NaN


class Layer:
    def __init__(self, isa, dtype, heads, kv_heads, size, window=None, threads=2, cap=None):
        rng = np.random.default_rng(1)
        self.q, self.k, self.v = (
            rounded(rng.normal(size=(TOKENS + 1, count, size)), dtype)
            for count in (heads, kv_heads, kv_heads)
        )
        self.k[POISON] = self.v[POISON] = np.nan
        self.sinks = rng.normal(size=heads).astype(np.float32)  # they come with a cap
        self.rig = Rig(isa, {"sinks": self.sinks}, dtype, threads, kv=(kv_heads, size), pages=40)
        q, k, v = (self.rig.feed(getattr(self, name).reshape(TOKENS + 1, -1)) for name in "qkv")
        extras = {"cap": cap, "sinks": self.rig.table("sinks")} if cap else {}
        self.attention = AttentionSpec(self.rig.cache, 2 / np.sqrt(size), window=window, **extras)
        self.rig.ops.store(k, v, self.rig.cache)
        self.out = self.rig.ops.attention(q, self.attention)
        self.run([([POISON] * PAGE, 0, [0])])
        self.run([], copies=[(0, page) for page in range(40)])  # every slot starts stale

    def run(self, spans, copies=()):
        return self.rig.run(self.out, spans, copies)

    def expected(self, tokens):
        """The output, and the same sum over the values' magnitudes."""
        group = self.q.shape[1] // self.k.shape[1]
        k, v = (np.float64(x[tokens]).repeat(group, axis=1) for x in (self.k, self.v))
        scores = np.einsum("qhd,khd->hqk", self.q[tokens], k) * self.attention.scale
        if cap := self.attention.cap:
            scores = cap * np.tanh(scores / cap)
        distance = np.subtract.outer(range(len(tokens)), range(len(tokens)))
        scores[:, (distance < 0) | (distance >= (self.attention.window or np.inf))] = -np.inf
        sinks = self.sinks[:, None, None] if cap else -np.inf
        sinks = np.broadcast_to(sinks, (*scores.shape[:2], 1))
        shares = softmax(np.concatenate([scores, sinks], -1), -1)[..., :-1]
        return (np.einsum("hqk,khd->qhd", shares, x).reshape(len(tokens), -1) for x in (v, abs(v)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [
        *((1, 1, 1), (2, 2, 7), (4, 2, 22), (7, 1, 48), (2, 2, 81), (50, 1, 4), (2, 1, 300)),
        *((9, 3, 64), (2, 2, 32), (21, 1, 96)),  # whole steps of the matrix unit
    ],
)
@pytest.mark.parametrize(("window", "cap"), [(None, None), (1, None), (7, 1.5), (40, None)])
def test_against_numpy(isa, dtype, heads, kv_heads, size, window, cap):
    layer = Layer(isa, dtype, heads, kv_heads, size, window, cap=cap)
    tokens = list(range(101))
    actual = layer.run([(tokens, 0, [7, 2, 30, 11])])
    expected, magnitude = layer.expected(tokens)
    # The dot-product instruction takes each share rounded to bfloat16's 8 bits.
    rounding = 2.0**-8 if isa in BFLOAT16_DOT and dtype == "bfloat16" else 0
    if isa in FIXED_POINT and dtype == "bfloat16":
        # Queries, keys, shares and values each lose up to 2^-16 of their vector's length.
        rounding, magnitude = 2.0**-13, np.linalg.norm(layer.v[tokens], axis=-1).max()
    assert (abs(actual - expected) <= 1e-5 + rounding * magnitude).all()


@pytest.mark.parametrize("chunk", [1, 2, 5, PAGE, PAGE + 1])
@pytest.mark.parametrize(("size", "window"), [(22, None), (22, 21), (64, None), (96, 40)])
def test_chunks_give_the_same_bits_over_stale_nans(isa, dtype, chunk, size, window):
    layer = Layer(isa, dtype, 6, 2, size, window)
    tokens = list(range(75))
    whole = layer.run([(tokens, 0, [0, 1, 2])])
    parts = [layer.run([(tokens[i : i + chunk], i, [5, 4, 3])]) for i in range(0, 75, chunk)]
    assert np.isfinite(whole).all()
    assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("window", [4, 5])
def test_a_nan_reaches_only_the_rows_that_see_it(isa, dtype, window):
    layer = Layer(isa, dtype, 3, 1, 10, window)
    for position in (10, 11):
        tokens = list(range(20))
        tokens[position] = POISON
        spoilt = np.isnan(layer.run([(tokens, 0, [0])])).any(axis=1)
        assert np.flatnonzero(spoilt).tolist() == list(range(position, position + window))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("size", [22, 64])
def test_shared_pages_give_the_same_bits_as_private_ones(isa, dtype, threads, size):
    layer = Layer(isa, dtype, 6, 2, size, threads=threads)
    prefix = list(range(2 * PAGE + 9))
    tails = [list(range(100 + i, 101 + i + i % 3)) for i in range(20)]
    layer.run([(prefix, 0, [0, 1, 2])])
    spans = [(tail, len(prefix), [0, 1, 25 - i]) for i, tail in enumerate(tails)]
    spans.insert(7, ([140, 141], 0, [3]))  # a stranger
    together = layer.run(spans, copies=[(2, 25 - i) for i in range(20)])

    alone = Layer(isa, dtype, 6, 2, size, threads=1)
    expected = [alone.run([(prefix + tail, 0, [0, 1, 2])])[len(prefix) :] for tail in tails]
    expected.insert(7, alone.run([([140, 141], 0, [0])]))
    assert_array_equal(together, np.concatenate(expected))
