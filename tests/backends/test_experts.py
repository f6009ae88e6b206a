"""The experts' kernel, against each expert run as a dense MLP in the same dtype."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.rig import Rig
from umbel.model.experts import Experts
from umbel.model.ops import Parameter


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int4"])
@pytest.mark.parametrize(("rows", "top_k", "renormalise"), [(1, 3, True), (45, 2, False)])
def test_a_row_is_the_weighted_sum_of_its_experts(isa, dtype, rows, top_k, renormalise):
    rng, hidden, count = np.random.default_rng(0), 70, 5
    block = Experts(hidden, 45, count, top_k, "silu", renormalise, bias=True, scaled=True)
    tensors = block.find(Parameter)
    arrays = {each.name: rng.normal(0, 0.3, each.shape).astype(np.float32) for each in tensors}
    x, rig = rng.normal(size=(rows, hidden)), Rig(isa, arrays, dtype)
    logits = np.float64(rig.rows(rig.ops.linear(rig.feed(x), block.router), range(rows)))

    def dense(expert):
        own = {name.removeprefix("expert_"): array[expert] for name, array in arrays.items()}
        rig = Rig(isa, own, dtype)
        inner = rig.ops.activate(rig.feed(x), rig.linear("gate", "up"), "silu")
        return rig.rows(rig.ops.linear(inner, rig.linear("down")), range(rows))

    odds = np.exp(logits)
    chosen = np.where(logits >= np.sort(logits)[:, -top_k, None], odds, 0)
    shares = chosen / (chosen if renormalise else odds).sum(1, keepdims=True)
    shares *= arrays["expert_scales"]
    expected = sum(shares[:, expert, None] * dense(expert) for expert in range(count))
    actual = rig.rows(block.forward(rig.ops, rig.feed(x)), range(rows))
    assert_allclose(actual, expected, rtol=0, atol=1e-5)
