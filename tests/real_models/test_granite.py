"""Experts on real weights, against transformers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import umbel
from tests.real_models.test_against_transformers import TEXT
from tests.support import oracle, reference

pytestmark = [pytest.mark.hub, pytest.mark.large]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [{"role": "user", "content": f"{TEXT}\n\nWhich plants does this name?"}]


@pytest.fixture(scope="module")
def theirs():
    with umbel.load(GRANITE) as lm:
        return oracle.load(lm.info.folder)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_float32_gives_the_same_tokens_and_logprobs(theirs, backend):
    with umbel.load(GRANITE, dtype="float32", backend=backend, device="cpu") as lm:
        result = lm.generate(CHAT, max_tokens=16, prompt_logprobs=True)
        oracle.assert_same_beams(
            lm, theirs, lm.encode("The capital of"), width=3, n=3, max_tokens=6, ends=[0]
        )
    ids, completion = result.prompt_tokens, result.completions[0]
    assert oracle.all_tokens(completion) == oracle.greedy(theirs, ids, 16)
    whole = ids + completion.tokens
    expected = oracle.logprobs(theirs, whole[:-1])[np.arange(len(whole) - 1), whole[1:]]
    assert_allclose(result.prompt_logprobs[1:] + completion.logprobs, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.002), ("int8", 0.02), ("int4", 0.3)])
def test_narrow_weights_stay_close(theirs, dtype, limit):
    """By the mean KL divergence from float32."""
    with umbel.load(GRANITE, dtype=dtype) as lm:
        ids = lm.encode(TEXT)
        branches = lm.prefill([ids[: end + 1] for end in range(len(ids))])
        actual = reference.log_softmax(np.stack([branch.logits for branch in branches]))
    expected = oracle.logprobs(theirs, ids)
    print(dtype, (np.exp(expected) * (expected - actual)).sum(1).mean())
    assert (np.exp(expected) * (expected - actual)).sum(1).mean() < limit
