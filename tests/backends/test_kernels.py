"""Each kernel against NumPy, on awkward shapes, for each instruction set of this machine."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import erf, expit

from tests.support.rig import Rig, as_held, as_multiplied, rounded
from umbel.model.ops import Norm, NormSpec, Rotary

WIDTHS = [1, 3, 16, 17, 100, 577]


def product(isa, dtype, x, weights):
    return as_multiplied(isa, dtype, x) @ as_held(isa, dtype, weights).T


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (2, 64), (3, 5), (31, 33), (64, 65), (129, 257), (577, 191)]
)
@pytest.mark.parametrize("bias", [False, True])
def test_linear_is_right_and_the_same_for_any_rows(isa, float_dtype, rng, inputs, outputs, bias):
    x = rounded(rng.normal(size=(29, inputs)), float_dtype)
    weights = rounded(rng.normal(size=(outputs, inputs)), float_dtype)
    offsets = np.float32(rng.normal(size=outputs)) * bias
    rig = Rig(isa, {"w": weights} | ({"w.bias": offsets} if bias else {}), float_dtype)
    y = rig.ops.linear(rig.feed(x), rig.linear("w"))
    whole = rig.rows(y, range(29))
    expected = product(isa, float_dtype, x, weights) + offsets
    assert_allclose(whole, expected, rtol=0, atol=2e-7 * inputs + 5e-7)
    for rows in range(1, 19):
        assert_array_equal(rig.rows(y, range(3, 3 + rows)), whole[3 : 3 + rows])
    for copies in 2, 4, 5:
        assert_array_equal(rig.rows(y, [*range(29)] * copies), np.tile(whole, (copies, 1)))


def test_pytorch_may_use_the_matrix_unit_between_two_products(isa, rng):
    torch = pytest.importorskip("torch")
    x, weights = (rounded(rng.normal(size=(rows, 96)), "bfloat16") for rows in (5, 70))
    rig = Rig(isa, {"w": weights}, "bfloat16", threads=1)
    y = rig.ops.linear(rig.feed(x), rig.linear("w"))
    ours, ones = rig.rows(y, range(5)), torch.ones(200, 200, dtype=torch.bfloat16)
    for _ in range(2):
        assert (ones @ ones == 200).all()
        assert_array_equal(rig.rows(y, range(5)), ours)


def test_stacked_linears_keep_their_own_columns_and_biases(isa, float_dtype, rng):
    shapes = {"x": (5, 7), "a": (3, 7), "a.bias": (3,), "b": (70, 7), "b.bias": (70,)}
    arrays = {name: rounded(rng.normal(size=shape), float_dtype) for name, shape in shapes.items()}
    rig = Rig(isa, arrays, float_dtype)
    a, b = rig.ops.linears(rig.feed(arrays["x"]), rig.linear("a", "b"))
    twice_a, twice_b = rig.ops.add(a, a), rig.ops.add(b, b)
    expected = product(isa, float_dtype, arrays["x"], arrays["a"]) + arrays["a.bias"]
    assert_allclose(rig.rows(twice_a, range(5)) / 2, expected, atol=1e-5)
    expected = product(isa, float_dtype, arrays["x"], arrays["b"]) + arrays["b.bias"]
    assert_allclose(rig.rows(twice_b, range(5)) / 2, expected, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 50])
def test_a_linear_adds_to_the_residual(isa, float_dtype, rng, rows):
    shapes = {"x": (rows, 7), "residual": (rows, 70), "w": (70, 7)}
    arrays = {name: rounded(rng.normal(size=shape), float_dtype) for name, shape in shapes.items()}
    rig = Rig(isa, arrays, float_dtype)
    y = rig.ops.linear(
        rig.feed(arrays["x"]), rig.linear("w"), residual=rig.feed(arrays["residual"])
    )
    expected = product(isa, float_dtype, arrays["x"], arrays["w"]) + arrays["residual"]
    assert_allclose(rig.rows(y, range(rows)), expected, atol=1e-5)


def test_every_float16_is_widened_exactly(isa):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    rig = Rig(
        isa,
        {"one": np.ones((1, 1), np.float32), "w": values[:, None], "row": values[None]},
        "float16",
    )
    product, row = (
        rig.ops.linear(rig.ops.embed_tokens(rig.table("one")), rig.linear("w")),
        rig.ops.embed_tokens(rig.table("row")),
    )
    assert_array_equal(rig.rows(product, [0])[0], values)
    assert_array_equal(rig.rows(row, [0])[0], values)


def test_a_nan_stays_in_its_row(isa, float_dtype, rng):
    x = rounded(rng.normal(size=(3, 5)), float_dtype)
    x[1] = np.nan
    rig = Rig(isa, {"x": x, "w": np.ones((9, 5), np.float32)}, float_dtype)
    y = rig.rows(rig.ops.linear(rig.ops.embed_tokens(rig.table("x")), rig.linear("w")), range(3))
    assert np.isnan(y).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("width", WIDTHS)
def test_embeddings_sums_and_selection(isa, float_dtype, rng, width):
    tokens, positions = (rounded(rng.normal(size=(n, width)), float_dtype) for n in (131, 70))
    rig = Rig(isa, {"tokens": tokens, "positions": positions}, float_dtype)
    total = rig.ops.add(
        rig.ops.embed_tokens(rig.table("tokens")), rig.ops.embed_positions(rig.table("positions"))
    )
    spans = [([130, 0, 64], 67, [0, 1, 2]), ([17], 0, [3])]
    picked = rig.run(rig.ops.select_rows(total), spans, selected=[3, 0, 2])
    tokens, positions = (np.float32(as_held(isa, float_dtype, x)) for x in (tokens, positions))
    assert_array_equal(picked, tokens[[17, 130, 64]] + positions[[0, 67, 69]])


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_norm(isa, rng, width, kind):
    x = np.float32(rng.normal(size=(40, width)) + 2)
    x[0] = 0
    gain, bias = np.float32(rng.normal(size=(2, width)))
    rig = Rig(isa, {"x": x, "n": gain} | ({"n.bias": bias} if kind == "layer" else {}))
    offsets = rig.table("n.bias") if kind == "layer" else None
    norm = Norm(NormSpec(kind, 1e-2), width, rig.table("n"), offsets)
    y = rig.rows(rig.ops.norm(rig.feed(x), norm), range(40))
    centred = np.float64(x) - (kind == "layer") * np.float64(x).mean(1, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-2) * gain
    assert_allclose(y, expected + (kind == "layer") * bias, atol=1e-5)


@pytest.mark.parametrize(("head_size", "pairs"), [(2, 1), (22, 11), (64, 32), (81, 17)])
def test_rotary(isa, rng, head_size, pairs):
    x = np.float32(rng.normal(size=(9, 3, head_size)))
    frequencies = np.float32(0.7 ** np.arange(pairs))
    rig = Rig(isa, {"x": x.reshape(9, -1)})
    turned = rig.ops.rotary(
        rig.ops.embed_tokens(rig.table("x")), Rotary(tuple(frequencies.tolist())), head_size
    )
    angles = np.float64(np.float32(np.arange(8000, 8009))[:, None, None] * frequencies)
    z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles)
    expected = np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], -1).reshape(9, -1)
    assert_allclose(rig.rows(turned, range(9), start=8000), expected, atol=1e-6)


ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x / 2 * (1 + erf(x / np.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("width", [1, 17, 577])
def test_activations(isa, rng, kind, width):
    x = np.float32(rng.normal(size=(20, width)) * 3)
    x[:8, 0] = [0, 87.5, -87.5, 1e4, -1e4, 1e30, -1e30, np.nan]
    x[7] = np.nan
    factor = np.float32(rng.uniform(-1, 1, width))
    same = np.eye(width, dtype=np.float32)
    rig = Rig(
        isa, {"x": x, "same": same, "same.bias": 0 * factor, "up": 0 * same, "up.bias": factor}
    )
    inputs = rig.ops.embed_tokens(rig.table("x"))
    plain = rig.ops.activate(inputs, rig.linear("same"), kind)
    gated = rig.ops.activate(inputs, rig.linear("same", "up"), kind)
    expected = ACTIVATIONS[kind](np.float64(x))
    assert_allclose(rig.rows(plain, range(20)), expected, rtol=1e-6, atol=1e-6)
    assert_allclose(rig.rows(gated, range(20)), expected * factor, rtol=1e-6, atol=1e-6)
