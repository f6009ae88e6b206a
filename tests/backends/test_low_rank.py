"""Adapters' terms in the native products, against NumPy, for every kind of weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.batches import ints, sequences_of
from tests.support.rig import BFLOAT16_DOT, Rig, rounded
from umbel.backends.native import _kernels as k
from umbel.model.low_rank import Factors, fused
from umbel.model.weights import convert
from umbel.protocols import AdapterRows, Lora

ROWS, INPUTS, SIZES = 150, 77, {"q": 70, "k": 9, "v": 70}


def factors(rng, names, rank, dtype="float32"):
    def random(*shape):
        return rounded(rng.normal(size=shape) / 4, dtype)

    return {name: Factors(random(rank, INPUTS), random(SIZES[name], rank)) for name in names}


class Product:
    def __init__(self, isa, rng, dtype, names, activation=None, threads=2):
        arrays = {name: np.float32(rng.normal(size=(SIZES[name], INPUTS)) / 8) for name in names}
        self.x = rounded(rng.normal(size=(ROWS, INPUTS)), "bfloat16")
        self.rig = rig = Rig(isa, arrays, dtype, threads)
        self.arrays, self.linear, x = arrays, rig.linear(*names), rig.feed(self.x)
        ops = rig.ops
        self.y = (
            ops.activate(x, self.linear, activation) if activation else ops.linear(x, self.linear)
        )
        rig.packed.fill(1)
        self.matrix = rig.packed.matrices[tuple(self.linear.weights)]

    def adapter(self, changes, dtype="float32"):
        a, b = (convert(each, dtype) for each in fused(self.linear.weights, changes))
        return Lora("", k.NativeAdapter(self.rig._cpu, k.Dtype[dtype], [(self.matrix, a, b)]))

    def run(self, runs, rows=range(ROWS)):
        batch = sequences_of([(list(rows), 0, [0] * 9)])
        batch = batch._replace(adapters=[AdapterRows(*run) for run in runs])
        result = np.empty((len(rows), k.Program.stride_for(self.y.width)), np.float32)
        self.rig.program.run(batch, None, ints([]), ints([]), self.y.buffer.number, result)
        return result[:, : self.y.width]

    def terms(self, changes):
        parts = [changes.get(name) for name in self.arrays]
        zeros = [np.zeros((ROWS, SIZES[name])) for name in self.arrays]
        x = np.float64(self.x)
        return np.hstack([x @ p.a.T @ p.b.T if p else z for p, z in zip(parts, zeros, strict=True)])


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_each_run_gets_its_own_term_and_other_rows_keep_their_bits(isa, rng, weights, dtype):
    product = Product(isa, rng, weights, "qkv")
    kinds = [("qv", 3, 0, 1), ("k", 16, 1, 3), ("qkv", 37, 4, 140), ("v", 1, 141, 148)]
    plain = product.run([])
    runs, expected = [], np.float64(plain)
    for names, rank, first, end in kinds:
        changes = factors(rng, names, rank, dtype)
        runs.append((product.adapter(changes, dtype), first, end))
        expected[first:end] += product.terms(changes)[first:end]
    mixed = product.run(runs)
    rounds_its_inputs = isa in BFLOAT16_DOT and dtype == "bfloat16"
    assert_allclose(mixed, expected, rtol=0, atol=0.05 if rounds_its_inputs else 1e-4)
    assert_array_equal(mixed[[3, 140, 148, 149]], plain[[3, 140, 148, 149]])
    for adapter, first, end in runs:
        assert_array_equal(product.run([(adapter, 0, 1)], [end - 1])[0], mixed[end - 1])
        assert_array_equal(product.run([(adapter, 0, ROWS)])[first:end], mixed[first:end])


@pytest.mark.parametrize("names", ["q", "v", "qv"])
def test_the_terms_come_before_a_gate(isa, rng, names):
    product, changes = Product(isa, rng, "float32", "qv", "relu", threads=1), factors(rng, names, 5)
    plain = product.x @ np.vstack(list(product.arrays.values())).T
    gate, up = np.hsplit(plain + product.terms(changes), 2)
    ours = product.run([(product.adapter(changes), 0, ROWS)])
    assert_allclose(ours, gate.clip(0) * up, rtol=0, atol=2e-4)


def test_matrices_that_share_an_a_share_its_ranks(rng):
    linear = Product(k.instruction_sets()[0], rng, "float32", "qkv").linear
    changes = factors(rng, "qkv", 4)
    assert len(fused(linear.weights, changes).a) == 12
    shared = {name: each._replace(a=changes["q"].a) for name, each in changes.items()}
    assert len(fused(linear.weights, shared).a) == 4


def test_nothing_wrong_gets_through_the_door(rng):
    product, other = (Product(k.instruction_sets()[0], rng, "float32", "q") for _ in range(2))
    changes, cpu, matrix = factors(rng, "q", 2), product.rig._cpu, product.matrix
    a, b = changes["q"]
    for wrong in (
        [(matrix, a[:, 1:].copy(), b)],
        [(matrix, a, b[1:])],
        [(matrix, a[:1], b)],
        [(matrix, a[:0], b[:, :0].copy())],
        [(matrix, np.float16(a), b)],
        [(matrix, a, np.asfortranarray(b))],
        [(other.matrix, a, b)],
        [(None, a, b)],
        [(matrix, a, b)] * 2,
    ):
        with pytest.raises((ValueError, TypeError)):
            k.NativeAdapter(cpu, k.Dtype.float32, wrong)
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        k.NativeAdapter(cpu, k.Dtype.int8, [])
    own = product.adapter(changes)
    for runs in (
        [(own, -1, 2)],
        [(own, 2, 2)],
        [(own, 0, ROWS + 1)],
        [(own, 0, 5), (own, 4, 6)],
        [(Lora("", None), 0, 1)],
        [(other.adapter(changes), 0, 1)],
    ):
        with pytest.raises(ValueError, match="adapter"):
            product.run(runs)
