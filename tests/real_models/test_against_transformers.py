import numpy as np
import pytest
from numpy.testing import assert_allclose

import umbel
from tests.support import oracle, reference

pytestmark = pytest.mark.hub

TEXT = (
    "The carrot family is named for its flower heads, in which a number of short stalks spread "
    "from a common point, somewhat like the ribs of an umbrella. Botanists in the seventeenth "
    "century noticed that dill, fennel, parsley and hemlock all shared this form, and it became "
    "one of the first groups of plants to be described as a family. Some of its members are "
    "staples of the kitchen, while others are among the most poisonous plants in Europe."
)


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
)
def models(request):
    with umbel.load(request.param, dtype="float32") as lm:
        yield lm, oracle.load(lm.info.folder)


@pytest.mark.parametrize("prompt", ["def fibonacci(n):", TEXT, " ".join([TEXT] * 7)], ids=len)
def test_float32_gives_the_same_tokens_and_logprobs(models, prompt):
    lm, theirs = models
    result = lm.generate(prompt, max_tokens=24, prompt_logprobs=True)
    ids, completion = result.prompt_tokens, result.completions[0]
    assert oracle.all_tokens(completion) == oracle.greedy(theirs, ids, 24)
    whole = ids + completion.tokens
    expected = oracle.logprobs(theirs, whole[:-1])
    chosen = expected[np.arange(len(whole) - 1), whole[1:]]
    assert_allclose(result.prompt_logprobs[1:] + completion.logprobs, chosen, rtol=0, atol=1e-3)
    last = reference.log_softmax(lm.prefill(ids).logits)
    assert_allclose(last, expected[len(ids) - 1], rtol=0, atol=1e-3)


def test_bfloat16_errs_no_more_than_that_of_transformers(models):
    exact_lm, exact_model = models
    ids = exact_lm.tokenizer.encode(TEXT)
    exact = oracle.logprobs(exact_model, ids)
    theirs = oracle.logprobs(oracle.load(exact_lm.info.folder, "bfloat16"), ids)
    with umbel.load(exact_lm.info.folder, dtype="bfloat16") as lm:
        branches = lm.prefill([ids[: end + 1] for end in range(len(ids))])
        ours = reference.log_softmax(np.stack([branch.logits for branch in branches]))

    def errors(logprobs):
        difference = exact - logprobs
        divergence = (np.exp(exact) * difference).sum(-1).mean()
        return np.array([divergence, abs(difference).mean(), abs(difference).max()])

    print("KL, mean, max:", errors(ours), "against", errors(theirs))
    assert (errors(ours) > 0).all()
    assert (errors(ours) <= errors(theirs)).all()
