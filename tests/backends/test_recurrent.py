"""The recurrent kernels against NumPy, and their bits from any saved state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from tests.support.batches import ints
from tests.support.rig import Rig
from umbel.model.ops import ConvSpec, DeltaSpec, StateSpec
from umbel.protocols import NO_SLOT, StateSlots

TOKENS = 23
RNG = np.random.default_rng


def assert_scans(rig, out, expected):
    def run(*parts):
        """Each part is its rows, the slot that it reads, and the slots to write by token."""
        spans = [(list(rows), rows.start, [0]) for rows, _, _ in parts]
        writes = [saves.get(row, NO_SLOT) for rows, _, saves in parts for row in rows]
        return rig.run(out, spans, slots=StateSlots(ints([p[1] for p in parts]), ints(writes)))

    whole = run((range(TOKENS), NO_SLOT, {0: 0, 9: 1}))
    assert_allclose(whole, expected, rtol=0, atol=2e-5)
    # Two forks read one slot, while another sequence goes on in place.
    forks = run((range(10, TOKENS), 1, {}), (range(1, 3), 0, {2: 0}), (range(10, 12), 1, {11: 2}))
    assert_array_equal(forks, whole[[*range(10, TOKENS), 1, 2, 10, 11]])
    assert_array_equal(run((range(3, 5), 0, {}), (range(12, 13), 2, {})), whole[[3, 4, 12]])


@pytest.mark.parametrize(
    ("width", "taps", "silu"), [(1, 2, False), (37, 4, True), (130, 16, False)]
)
def test_convolution(isa, width, taps, silu):
    x = np.float32(RNG(0).normal(size=(TOKENS, width)))
    arrays = {"weight": np.float32(RNG(1).normal(size=(width, 1, taps))), "bias": x[0]}
    state = StateSpec("", (taps - 1, width))
    rig = Rig(isa, arrays, states=[StateSpec("another", (3, 5)), state])
    out = rig.ops.convolve(rig.feed(x), ConvSpec(state, *map(rig.table, arrays), silu))
    padded = np.pad(np.float64(x), ((taps - 1, 0), (0, 0)))
    y = x[0] + sum(padded[at : at + TOKENS] * arrays["weight"][:, 0, at] for at in range(taps))
    assert_scans(rig, out, y * expit(y) if silu else y)


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_size", "value_size", "tiled"),
    [(1, 1, 1, 1, False), (6, 2, 11, 19, False), (6, 2, 11, 19, True), (2, 2, 64, 131, False)],
)
def test_delta_rule(isa, heads, key_heads, key_size, value_size, tiled):
    shapes = (key_heads, key_size), (key_heads, key_size), (heads, value_size), (heads,), (heads,)
    q, k, v, a, b = (RNG(seed).normal(size=(TOKENS, *shape)) for seed, shape in enumerate(shapes))
    arrays = {"log_rate": np.float32(a[0] - 1), "offset": np.float32(b[0])}
    spec = StateSpec("", (heads, key_size, value_size))
    rig = Rig(isa, arrays, states=[StateSpec("another", (3, 5)), spec])
    inputs = np.hstack([each.reshape(TOKENS, -1) for each in (q, k, v)]), a, b
    delta = DeltaSpec(spec, key_heads, *map(rig.table, arrays), tiled)
    out = rig.ops.delta_rule(*map(rig.feed, inputs), delta)

    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    own = np.arange(heads) % key_heads if tiled else np.arange(heads) // (heads // key_heads)
    q, k = q[:, own], k[:, own]
    decays = np.exp(-np.exp(arrays["log_rate"]) * np.logaddexp(0, a + arrays["offset"]))
    state, expected = np.zeros(spec.shape), []
    for t in range(TOKENS):
        state *= decays[t, :, None, None]
        change = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) * expit(b[t, :, None])
        state += np.einsum("hk,hv->hkv", k[t], change)
        expected.append(np.einsum("hkv,hk->hv", state, q[t]).ravel() / np.sqrt(key_size))
    assert_scans(rig, out, expected)
