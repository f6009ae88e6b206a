"""8- and 4-bit matrices: how close they keep weights, and their products against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit

import umbel
from tests.support.rig import Rig, as_held, as_inputs

pytestmark = pytest.mark.parametrize("dtype", ["int8", "int4"])


def test_the_error_of_bell_shaped_weights(isa, dtype, rng):
    weights = rng.normal(size=(200, 640)) * np.logspace(-20, 20, 200)[:, None]
    errors = (as_held(isa, dtype, weights) - weights) / weights.std(1, keepdims=True)
    # Evenly spaced levels give 0.0053 with 8 bits, and 0.086 with 4.
    assert np.sqrt((errors**2).mean()) < {"int8": 0.0056, "int4": 0.077}[dtype]


def test_zeros_and_lone_weights(isa, dtype):
    weights = np.zeros((3, 70))
    weights[1, 3], weights[2, 69] = 127, -254
    assert_array_equal(as_held(isa, dtype, weights), weights)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (31, 33), (64, 65), (129, 257), (577, 70)])
def test_products_are_right_and_the_same_for_any_rows(isa, dtype, rng, inputs, outputs):
    x = np.float32(rng.standard_t(2, size=(60, inputs)))
    x[1], x[2] = 0, 1e-35
    weights, bias = (
        np.float32(rng.normal(size=(outputs, inputs))),
        np.float32(rng.normal(size=outputs)),
    )
    rig = Rig(isa, {"x": x, "w": weights, "w.bias": bias}, dtype)
    y = rig.ops.linear(rig.ops.embed_tokens(rig.table("x", least="float32")), rig.linear("w"))
    whole = rig.rows(y, range(60))
    left, right = as_inputs(isa, dtype, x), as_held(isa, dtype, weights).T
    assert (abs(whole - (left @ right + bias)) <= 5e-7 * (abs(left) @ abs(right) + abs(bias))).all()
    for rows in range(1, 15):
        assert_array_equal(rig.rows(y, range(3, 3 + rows)), whole[3 : 3 + rows])


def test_the_largest_products_do_not_saturate(isa, dtype, rng):
    x = np.float32(rng.choice([-1, 1], (40, 1)) * rng.uniform(0.9, 1, (40, 64)))
    x[0], x[1] = 1, -1  # halves of the limit, which both round away from zero
    weights = np.float32([[1], [-1]]).repeat(64, axis=1)
    rig = Rig(isa, {"w": weights}, dtype)
    y = rig.rows(rig.ops.linear(rig.feed(x), rig.linear("w")), range(40))
    assert abs(y - as_inputs(isa, dtype, x) @ as_held(isa, dtype, weights).T).max() < 1e-4


def test_a_gate(isa, dtype, rng):
    x, gate, up = (np.float32(rng.normal(size=(rows, 40))) for rows in (9, 75, 75))
    rig = Rig(isa, {"x": x, "gate": gate, "up": up}, dtype)
    y = rig.ops.activate(rig.feed(x), rig.linear("gate", "up"), "silu")
    gates, ups = (as_inputs(isa, dtype, x) @ as_held(isa, dtype, w).T for w in (gate, up))
    assert abs(rig.rows(y, range(9)) - gates * expit(gates) * ups).max() < 1e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_not_hidden(isa, dtype, bad):
    x, weights = np.ones((3, 70), np.float32), np.ones((4, 70), np.float32)
    x[1, 40] = weights[2, 5] = bad
    rig = Rig(isa, {"x": x, "w": weights}, dtype)
    y = rig.rows(
        rig.ops.linear(rig.ops.embed_tokens(rig.table("x", least="float32")), rig.linear("w")),
        range(3),
    )
    assert_array_equal(np.isnan(y), np.logical_or.outer([0, 1, 0], [0, 0, 1, 0]))


def test_a_model_reports_its_dtype(llama_folder, dtype):
    assert umbel.load(llama_folder, dtype=dtype).info.dtype == dtype
