"""Each kernel of the forward pass against NumPy, at sizes that fit no tile."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import erf, expit, softmax

from umbel.backends.cuda.kernels import activations, experts, norms, pages, products, rotary
from umbel.backends.cuda.kernels.norms import Scaling
from umbel.backends.cuda.kernels.products import TILINGS, Affine
from umbel.backends.cuda.kernels.rotary import Heads, Turns

ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": expit,
    "clamped_silu": lambda x: np.minimum(x, 7) * expit(1.702 * np.minimum(x, 7)),
}
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def random(device):
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=torch.float32: torch.tensor(rng.normal(size=shape)).to(
        device, dtype
    )


def exact(tensor):
    return tensor.double().cpu().numpy()


def assert_near(tensor, expected):
    """Within one rounding to its dtype, and float32's error in the sums before that."""
    slack = 2e-5 * np.abs(expected).max()
    assert_allclose(exact(tensor), expected, rtol=torch.finfo(tensor.dtype).eps, atol=slack)


def applied(affine, x):
    return exact(x) @ exact(affine.weight).T + exact(affine.bias)


@HALVES
def test_a_product_has_the_same_bits_in_every_tile_and_batch(random, dtype):
    x, residual = random(19, 275, dtype=dtype), random(19, 37)
    affine = Affine(random(37, 275, dtype=dtype), random(37, dtype=dtype))
    first, *others = (products.product(x, affine, residual=residual, tilings=[t]) for t in TILINGS)
    assert_near(first, applied(affine, x) + exact(residual))
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(products.product(x[17:18], affine, residual=residual[17:18]), first[17:18])


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_after_a_product_and_alone(random, kind):
    half, function = torch.float16, ACTIVATIONS[kind]
    x = random(3, 45, dtype=half)
    gate, up = (Affine(random(21, 45, dtype=half), random(21, dtype=half)) for _ in range(2))
    assert_near(products.product(x, up, activation=kind), function(applied(up, x)))
    factor = np.clip(applied(up, x), -7, 7) + 1 if kind == "clamped_silu" else applied(up, x)
    gated = products.product(x, up, gate=gate, activation=kind, dtype=half)
    assert_near(gated, function(applied(gate, x)) * factor)
    a, b = 9 * random(30, 50)[:, 3:40], random(30, 41)[:, 4:]
    for first in a, a[:, :1]:
        assert_near(activations.multiply(first, b, kind), function(exact(first)) * exact(b))
    assert activations.multiply(a * torch.nan, b, kind).isnan().all()


def test_a_cap(random):
    x = random(3, 401) * torch.tensor([[0.1], [30], [1e6]], device=random().device)
    assert_near(activations.cap(x, 30), 30 * np.tanh(exact(x) / 30))


def test_a_product_of_values_past_the_range_of_float16(random):
    x, affine = 1e7 * random(5, 150), Affine(random(18, 150), random(18))
    expected = applied(affine, x)  # which TF32 has 11 bits for
    assert_allclose(
        exact(products.product(x, affine)), expected, atol=3e-3 * np.abs(expected).max()
    )


def normed(x, scaling, size):
    parts = x.reshape(len(x), -1, size)
    parts = parts - parts.mean(-1, keepdims=True) * (scaling.kind == "layer")
    parts = parts / np.sqrt((parts**2).mean(-1, keepdims=True) + scaling.epsilon)
    parts = parts * (1 if scaling.gain is None else exact(scaling.gain))
    return (parts + (0 if scaling.bias is None else exact(scaling.bias))).reshape(x.shape)


@pytest.mark.parametrize(("width", "size"), [(35, 35), (57, 19), (2100, 2100)])
@pytest.mark.parametrize("kinds", [("rms", "layer"), ("layer", "rms")])
def test_a_norm_a_sum_and_another_norm(random, width, size, kinds):
    x, residual = (3 + random(5, width + 2))[:, 2:], random(5, width)
    first, then = Scaling(kinds[0], 0.1, random(size), random(size)), Scaling(kinds[1], 0.2)
    wide, narrow = norms.norm(x, size, first, 0.7, residual, then, torch.bfloat16)
    expected = exact(residual) + 0.7 * normed(exact(x), first, size)
    assert_near(wide, expected)
    assert_near(narrow, normed(expected, then, size))


@pytest.mark.parametrize(("size", "half"), [(22, 11), (21, 3), (7, 0)])
def test_heads_are_normed_turned_and_stored(random, device, size, half):
    q, k, v = random(13, 7 * size).split([3 * size, 2 * size, 2 * size], 1)
    roles = Heads(q, 0.1, random(size)), Heads(k, 0.2, random(size)), Heads(v, 0.3)
    angles, slots = random(13, half), [*range(70, 10, -5), -1]
    cache = torch.zeros(5, 16, 2, 2, size, dtype=torch.float16, device=device)
    turns = Turns(angles.cos(), angles.sin(), 1.2) if half else None
    queries = rotary.place(*roles, turns, cache, torch.tensor(slots).to(device, torch.int32))

    def expected(role, is_turned):
        x = normed(exact(role.x), Scaling("rms", *role[1:]), size).reshape(13, -1, size)
        if is_turned:
            pairs = x[..., :half] + 1j * x[..., half : 2 * half]
            pairs *= 1.2 * np.exp(1j * exact(angles))[:, None]
            x[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
        return x

    assert_near(queries.view(13, 3, size), expected(roles[0], True))
    stored = np.zeros((80, 2, 2, size))
    stored[slots[:-1]] = np.stack([expected(roles[1], True), expected(roles[2], False)], 1)[:-1]
    assert_near(cache.flatten(0, 1), stored)


@pytest.mark.parametrize("renormalise", [False, True])
def test_experts(random, renormalise):
    half, rows = torch.float16, 23
    x, logits, scales = random(rows, 19, dtype=half), random(rows, 7), random(7)
    logits[:, 2], logits[:, 5] = 3, -99  # one has more rows than a tile, and one has none
    up, down = (
        Affine(random(7, *shape, dtype=half), random(7, shape[0], dtype=half))
        for shape in ((13, 19), (19, 13))
    )

    def run(which):
        groups, shares = experts.route(logits[which], 3, renormalise, scales)
        inner = products.product(
            x[which], up, gate=up, activation="relu", groups=groups, dtype=half
        )
        return inner, experts.mix(products.product(inner, down, groups=groups), shares)

    inner, y = run(slice(None))
    chosen = np.argsort(-exact(logits))[:, :3]
    shares = np.take_along_axis(softmax(exact(logits), 1), chosen, 1)
    shares = shares / (shares.sum(1, keepdims=True) if renormalise else 1) * exact(scales)[chosen]
    ups = np.einsum("rkoi,ri->rko", exact(up.weight)[chosen], exact(x)) + exact(up.bias)[chosen]
    assert_near(inner := inner.view(rows, 3, 13), np.maximum(ups, 0) * ups)
    downs = np.einsum("rkoi,rki->rko", exact(down.weight)[chosen], exact(inner))
    assert_near(y, np.einsum("rk,rko->ro", shares, downs + exact(down.bias)[chosen]))
    assert torch.equal(run(slice(20, 21))[1], y[20:21])


def test_any_logits_pick_real_and_distinct_experts(device):
    rows = [[np.nan] * 5, [-np.inf] * 5, [1, 2, 2, np.nan, 2]] * 120  # more picks than one block
    groups, shares = experts.route(torch.tensor(rows, device=device), 3, True, None)
    chosen = np.array([[0, 1, 2], [0, 1, 2], [1, 2, 4]] * 120).ravel()
    for expert, count in enumerate(groups.counts.tolist()):
        assert groups.picks[expert, :count].tolist() == np.flatnonzero(chosen == expert).tolist()
    assert shares.isnan().all()


def test_pages_are_copied_in_order(random, device):
    pool, copies = random(2, 6, 2100, dtype=torch.float16), [(1, 2), (2, 3), (4, 1)]
    expected = pool[:, [0, 4, 1, 1, 4, 5]]
    pages.copy_pages(pool, torch.tensor(copies).to(device, torch.int32).flatten())
    assert torch.equal(pool, expected)
