"""GGML's blocks in the kernels, against what the gguf package says that they hold."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit

from tests.support.blocks import assert_products, quantised, random_blocks, values_of
from tests.support.rig import Rig, as_inputs
from umbel.model.quantised import PACKED


@pytest.fixture(params=PACKED)
def dtype(request):
    return request.param


def whole_blocks(dtype, inputs):
    return -(-inputs // PACKED[dtype].weights) * PACKED[dtype].weights


def held(isa, dtype, blocks):
    rig = Rig(isa, {"w": quantised(dtype, blocks)})
    return rig.rows(rig.ops.embed_tokens(rig.table("w")), range(len(blocks)))


@pytest.mark.parametrize("size", [1e-3, 1, 1000])  # the first has subnormal scales
def test_every_weight_is_kept_exactly(isa, dtype, rng, size):
    blocks = random_blocks(dtype, (37, whole_blocks(dtype, 600)), rng, size)
    assert_array_equal(held(isa, dtype, blocks), values_of(dtype, blocks))


def test_every_exponent_of_mxfp4(isa, rng):
    blocks = random_blocks("mxfp4", (256, 32), rng)
    blocks[:, 0] = range(256)
    with np.errstate(over="ignore"):
        assert_array_equal(held(isa, "mxfp4", blocks), values_of("mxfp4", blocks))


def test_a_matrix_takes_the_size_of_its_file(isa, dtype, rng):
    blocks = random_blocks(dtype, (1024, 1024), rng)
    rig = Rig(isa, {"w": quantised(dtype, blocks)})
    assert blocks.size <= rig.packed.matrix(rig.table("w")).bytes < 1.04 * blocks.size


@pytest.mark.parametrize(
    ("inputs", "outputs", "counts"),
    [(32, 1, [1]), (96, 65, [2]), (288, 33, range(1, 15)), (800, 130, [1, 5])],
)
def test_products_are_right_and_the_same_for_any_rows(isa, dtype, rng, inputs, outputs, counts):
    inputs = whole_blocks(dtype, inputs)
    x = np.float32(rng.standard_t(2, size=(60, inputs)))
    x[1] = 0
    blocks, bias = (
        random_blocks(dtype, (outputs, inputs), rng),
        np.float32(rng.normal(size=outputs)),
    )
    rig = Rig(isa, {"w": quantised(dtype, blocks), "w.bias": bias})
    y = rig.ops.linear(rig.feed(x), rig.linear("w"))
    whole = rig.rows(y, range(60))
    assert_products(whole, as_inputs(isa, dtype, x), values_of(dtype, blocks), bias)
    for rows in counts:
        assert_array_equal(rig.rows(y, range(3, 3 + rows)), whole[3 : 3 + rows])


@pytest.mark.parametrize("rows", [2, 8])
def test_the_largest_sums_do_not_overflow(isa, dtype, rng, rows):
    blocks = random_blocks(dtype, (5, 256), rng)
    codes = {"q5_1": np.s_[4:], "mxfp4": np.s_[1:], "q6_k": np.s_[:192]}
    codes |= dict.fromkeys(["q4_k", "q5_k"], np.s_[16:])
    extremes = np.uint8([0, 0xFF, 0x77, 0x7F, 0x80])[:, None, None]
    blocks.reshape(5, -1, PACKED[dtype].bytes)[..., codes.get(dtype, np.s_[2:])] = extremes
    x = np.float32([[1], [-1]] * (rows // 2)).repeat(256, axis=1)
    rig = Rig(isa, {"w": quantised(dtype, blocks)})
    y = rig.rows(rig.ops.linear(rig.feed(x), rig.linear("w")), range(rows))
    assert_products(y, as_inputs(isa, dtype, x), values_of(dtype, blocks))


@pytest.mark.parametrize("other", ["q4_k", "q6_k"])
def test_matrices_of_one_input_keep_their_own_types(isa, rng, other):
    """With the same type they are fused, and their rows share vectors."""
    x, types = np.float32(rng.normal(size=(9, 256))), {"a": "q4_k", "b": "q4_k", "c": other}
    blocks = {name: random_blocks(dtype, (21, 256), rng, 0.1) for name, dtype in types.items()}
    biases = {f"{name}.bias": np.float32(rng.normal(size=21)) for name in types}
    rig = Rig(isa, {name: quantised(types[name], each) for name, each in blocks.items()} | biases)
    fed, left = rig.feed(x), as_inputs(isa, "q4_k", x)
    a, b, c = (left @ values_of(types[n], blocks[n]).T + biases[f"{n}.bias"] for n in types)
    parts = rig.ops.linears(fed, rig.linear(*types))
    gated = rig.ops.activate(fed, rig.linear("b", "c"), "silu")
    for value, expected in zip([*parts, gated], [a, b, c, b * expit(b) * c], strict=True):
        assert abs(rig.rows(rig.ops.scale(value, 1), range(9)) - expected).max() < 2e-5


def test_what_is_not_finite_is_not_hidden(isa, rng):
    x, blocks = np.ones((3, 512), np.float32), random_blocks("q4_k", (4, 512), rng)
    x[1, 40], blocks[2, 144:146] = np.inf, np.float16([np.nan]).view(np.uint8)
    rig = Rig(isa, {"w": quantised("q4_k", blocks)})
    y = rig.rows(rig.ops.linear(rig.feed(x), rig.linear("w")), range(3))
    assert_array_equal(np.isnan(y), np.logical_or.outer([0, 1, 0], [0, 0, 1, 0]))
