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


def divergence(lm):
    """The mean KL divergence from float32."""
    ids = lm.encode(TEXT)
    expected = oracle.logprobs(oracle.load(lm.info.folder), ids)
    branches = lm.prefill([ids[: end + 1] for end in range(len(ids))])
    actual = reference.log_softmax(np.stack([branch.logits for branch in branches]))
    return (np.exp(expected) * (expected - actual)).sum(1).mean()


@pytest.mark.parametrize(("dtype", "limit"), [("int8", 0.006), ("int4", 0.2)])
def test_quantised_weights_stay_close(dtype, limit):
    lm = umbel.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    assert divergence(lm) < limit
    assert lm.info.weight_bytes < lm.info.parameters * {"int8": 1.1, "int4": 0.7}[dtype]


@pytest.mark.parametrize(("dtype", "limit"), [("int8", 0.015), ("int4", 0.07)])
def test_a_head_that_follows_a_layer_norm_is_spared(dtype, limit):
    """In 8 bits, it brings the divergence to 0.055 and 0.1."""
    assert divergence(umbel.load("openai-community/gpt2", dtype=dtype)) < limit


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


@pytest.mark.parametrize(
    ("prompt", "ends", "options"),
    [
        ("The capital of France", "", {"width": 2}),
        ("The capital of France", ".", {"width": 5, "length_penalty": 0.0}),
        ("She opened the door and", ".,\n", {"width": 4, "early_stopping": True}),
        (
            "She opened the door and",
            ".,",
            {"width": 3, "length_penalty": 2.0, "early_stopping": "never"},
        ),
        ("One, two,", ".", {"width": 8, "repetition_penalty": 1.5}),
        ("One, two,", ".", {"width": 4, "length_penalty": -0.25}),
        (TEXT, ".,", {"width": 3, "length_penalty": 1.5, "no_repeat_ngram": 2}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_beam_search_gives_the_same_sequences_and_scores(models, prompt, ends, options):
    lm, theirs = models
    ends = lm.eos_token_ids + [lm.tokenizer.encode(end)[0] for end in ends]
    ids = lm.encode(prompt)
    oracle.assert_same_beams(
        lm, theirs, ids, n=options["width"], max_tokens=12, ends=ends, **options
    )


def test_scores_are_those_of_lm_evaluation_harness(models):
    """Its rule: spaces move to the continuation, which gets the whole's remaining tokens."""
    lm, theirs = models
    for prompt, texts in ("The sky is", [" blue", " a potato"]), ("Q: 2 + 2?\nA: ", ["four", "4"]):
        context = lm.encode(prompt.rstrip())
        for text, completion in zip(texts, lm.score(prompt, texts).completions, strict=True):
            tokens = lm.encode(prompt + text)[len(context) :]
            rows = oracle.logprobs(theirs, context + tokens)[len(context) - 1 : -1]
            assert (completion.text, completion.tokens) == (text, tokens)
            assert completion.score == pytest.approx(
                rows[range(len(tokens)), tokens].sum(), abs=1e-3
            )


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
