"""Each filter against its usual implementation, through the options that users set."""

import sys

import entmax
import numpy as np
import pytest
import torch
import transformers as hf

import umbel
from tests.support import reference, tiny
from umbel.decoding import filters
from umbel.decoding.filters import entmax as our_entmax
from umbel.decoding.penalties import Ngrams
from umbel.decoding.randomness import sample_seed

SIZE = tiny.VOCAB
RNG = np.random.default_rng(0)
ROWS = {
    "peaked": RNG.normal(size=SIZE) * 4,
    "broad": RNG.normal(size=SIZE) / 2,
    "tied": RNG.integers(-2, 3, SIZE) * 1.0,
    "flat": np.zeros(SIZE),
    "one left": np.where(np.arange(SIZE) == 9, 1.0, -np.inf),
}
FILTERS = [
    (filters.top_k, hf.TopKLogitsWarper, [1, 7, 100, 10**6]),
    (filters.top_p, hf.TopPLogitsWarper, [1e-9, 0.313, 0.953]),
    (filters.min_p, hf.MinPLogitsWarper, [0.01, 0.5, 1.0]),
    (filters.typical_p, hf.TypicalLogitsWarper, [1e-9, 0.313, 0.953]),
]


@pytest.fixture(scope="module", params=[*ROWS, pytest.param("real", marks=pytest.mark.hub)])
def row(request):
    if request.param in ROWS:
        return ROWS[request.param]
    with umbel.load("openai-community/gpt2") as lm:
        return np.float64(lm.prefill("I saw a").logits)


@pytest.mark.parametrize(("ours", "theirs", "settings"), FILTERS)
def test_against_transformers(row, ours, theirs, settings):
    finite = row[row > -np.inf]
    for setting in settings:
        kept = theirs(setting)(None, torch.tensor(row)[None])[0].numpy()
        # By value: which of several tied tokens top-p keeps is up to the sort.
        assert sorted(finite[ours(finite, setting)]) == sorted(kept[kept > -np.inf])


@pytest.mark.parametrize("alpha", [1.001, 1.05, 1.3, 1.5, 2.0])
def test_entmax_against_its_package(row, alpha):
    expected = entmax.entmax_bisect(torch.tensor(row).clamp(min=-1e9), alpha, n_iter=100).numpy()
    actual = our_entmax(row[row > -np.inf], alpha)
    np.testing.assert_allclose(actual, expected[row > -np.inf], rtol=0, atol=1e-9)
    assert ((actual > 1e-300) == (expected[row > -np.inf] > 1e-300)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"top_fraction": 0.02},
        {"typical_p": 0.5},
        {"entmax": 1.3},
        {
            "top_k": 90,
            "top_fraction": 0.2,
            "top_p": 0.97,
            "min_p": 0.004,
            "typical_p": 0.9,
            "entmax": 1.1,
        },
    ],
)
def test_filters_apply_in_order_after_the_temperature(shared_model, options):
    logits = shared_model.prefill("Once").logits
    scores = torch.tensor(logits, dtype=torch.float64)[None] / 1.5
    warpers = {
        "top_k": hf.TopKLogitsWarper,
        "top_fraction": lambda share: hf.TopKLogitsWarper(int(np.ceil(share * SIZE))),
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "typical_p": hf.TypicalLogitsWarper,
        "entmax": lambda a: lambda _, x: entmax.entmax_bisect(x.clamp(min=-1e9), a).log(),
    }
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    result = shared_model.generate(
        "Once", n=300, max_tokens=1, temperature=1.5, seed=0, ignore_eos=True, **options
    )
    noise = [reference.gumbel_noise(sample_seed(0, sample), 0, SIZE) for sample in range(300)]
    assert [c.tokens[0] for c in result.completions] == (scores.numpy() + noise).argmax(1).tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_no_repeat_ngram_against_transformers(size):
    for seed in range(100):
        tokens = np.random.default_rng(seed).integers(0, 3, 1 + seed % 12).tolist()
        scores = hf.NoRepeatNGramLogitsProcessor(size)(torch.tensor([tokens]), torch.zeros(1, 3))
        cut = seed % (len(tokens) + 1)
        ngrams = Ngrams(size, tokens[:cut])
        for end in range(cut, len(tokens)):
            ngrams.fork().push([*tokens[cut:end], 2 - tokens[end]])  # the parent stays as it was
            ngrams.push(tokens[cut : end + 1])
        assert set(ngrams.repeats()) == set(np.flatnonzero(scores[0].isinf()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1e-40},
        {"n": 4, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "temperature": 1.3},
        {
            "n": 4,
            "repetition_penalty": 1.5,
            "presence_penalty": 1,
            "logit_bias": {5: 3},
            "min_tokens": 20,
        },
    ],
)
def test_a_processor_that_does_nothing_changes_nothing(shared_model, options):
    options = {"max_tokens": 30, "seed": 0, "top_logprobs": 2, **options}
    expected = shared_model.generate("Once", **options)
    assert shared_model.generate("Once", processors=[lambda _, x: x], **options) == expected


def test_processors_run_in_order_on_edited_logits_and_cannot_lift_a_ban(lm):
    calls = []

    def prefer_low_ids(tokens, logits):
        calls.append((tokens, logits.copy()))
        return -np.arange(len(logits))

    def ban_one(tokens, logits):
        logits[1] = -np.inf
        return logits

    options = {"logit_bias": {0: -np.inf, 9: 2.0}, "max_tokens": 2}
    result = lm.generate([7, 8], processors=[prefer_low_ids, ban_one], **options)
    assert result.completions[0].tokens == [2, 2]
    assert [tokens for tokens, _ in calls] == [[7, 8], [7, 8, 2]]
    difference = calls[0][1] - lm.prefill([7, 8]).logits
    assert difference[[0, 9, 10]].tolist() == pytest.approx([-np.inf, 2, 0], abs=1e-6)


@pytest.mark.parametrize("method", ["generate", "beam_search"])
def test_a_faulty_processor_reaches_its_caller_and_no_one_else(lm, method, same):
    expected = lm.generate("Once", seed=0)
    neighbour = lm.stream("Once", seed=0)
    for processor, error, words in [
        (lambda t, x: 1 / 0, ZeroDivisionError, "zero"),
        (lambda t, x: sys.exit("bye"), SystemExit, "bye"),
        (lambda t, x: None, umbel.OptionError, "NoneType"),
        (lambda t, x: x[:5], umbel.OptionError, "351 logits"),
        (lambda t, x: x * np.nan, umbel.OptionError, "NaN"),
        (lambda t, x: x - np.inf, umbel.OptionError, "banned by processors"),
        (lambda t, x: lm.prefill(t).logits, umbel.UmbelError, "its own model"),
    ]:
        with pytest.raises(error, match=words):
            getattr(lm, method)("Once", processors=[processor])
    assert [neighbour.result(), lm.generate("Once", seed=0)] == same([expected] * 2)
