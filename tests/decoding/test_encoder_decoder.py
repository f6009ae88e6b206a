"""Every method on a model with an encoder."""

import json
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import umbel
from tests.support import oracle, tiny
from tests.support.hub_models import IDS, save, t5
from tests.support.shell import run
from tests.support.spy import Spy
from tests.support.trained import sentencepiece_model

METHODS = [
    {},
    {"n": 3, "top_p": 0.9},
    {"width": 3, "n": 2},
    {"width": 4, "groups": 2, "diversity": 1.0},
    {"width": 3, "n": 3, "temperature": 1.0},
    {"context_length": 5},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("t5")
    save(t5(feed_forward_proj="gated-gelu"), path)
    return path


@pytest.fixture
def lm(folder):
    with umbel.load(folder) as model:
        yield model


@pytest.fixture
def pieces(folder, tmp_path):
    """The flags for a tokenizer like T5's own."""
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model("unigram"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 200}))
    return {"tokenizer": str(tmp_path)}


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_the_same_bits_alone_beside_a_long_input_uncached_and_in_a_small_cache(
    folder, lm, options, same
):
    options = options | {"max_tokens": 36, "seed": 5}
    beside = lm.generate([IDS, tiny.random_ids(700), IDS[:3]], **options)[0]
    assert (beside.prompt_tokens, beside.cached_tokens) == (IDS, 0)
    again = lm.generate(IDS, **options)
    assert (again.completions, again.cached_tokens) == same((beside.completions, len(IDS)))
    assert lm.generate(IDS, use_cache=False, **options).completions == same(beside.completions)
    page = lm.info.cache_bytes * 32 // lm.info.cache_tokens
    small = umbel.load(folder, cache_memory=5 * page, threads=1)
    assert small.generate([IDS, IDS[1:]], **options)[0].completions == same(beside.completions)


def test_the_encoder_runs_once_for_all_branches(lm):
    spy = Spy(lm)
    lm.beam_search(IDS, width=8, max_tokens=40)
    lm.generate(IDS[1:], n=8, max_tokens=40, use_cache=False)
    assert [len(tokens) for batch in spy.batches for tokens, _ in batch.encode] == [70, 69]


def test_beams_and_penalties_are_those_of_transformers(folder, lm):
    model = oracle.load(folder)
    oracle.assert_same_beams(lm, model, IDS, width=4, n=4, max_tokens=9, ends=list(range(1, 30)))
    expected = oracle.greedy(model, IDS, 30, repetition_penalty=3.0, no_repeat_ngram_size=2)
    ours = lm.generate(IDS, max_tokens=30, repetition_penalty=3.0, no_repeat_ngram=2)
    assert oracle.all_tokens(ours.completions[0]) == expected


def test_scores_and_branches_of_an_input_over_512_tokens(folder, lm, same):
    source, targets = tiny.random_ids(900), [9, 8, 7, 1]
    expected = oracle.logprobs(oracle.load(folder), [0, *targets[:-1]], source=source)
    expected = expected[np.arange(4), targets]
    scored = lm.score(source, [targets[:-1]], end=True).completions[0]
    assert_allclose([*scored.logprobs, scored.end_logprob], expected, rtol=0, atol=1e-4)
    branch = lm.prefill(source)
    assert_allclose(lm.advance([branch], [targets[:2]])[0], expected[:2], rtol=0, atol=1e-4)
    assert lm.score(branch, [[7]]).completions[0].logprobs == same(scored.logprobs[2:])


def test_what_needs_a_predicted_prompt_is_refused(lm):
    with pytest.raises(umbel.OptionError, match="prompt_logprobs"):
        lm.generate(IDS, prompt_logprobs=True)
    with pytest.raises(umbel.OptionError, match="perplexity"):
        lm.perplexity(IDS)


@pytest.mark.parametrize(
    "constraint",
    [
        {"choices": ["a", "an"]},
        {"regex": "an?"},
        {"grammar": 'start: "a" "n"?'},
        {"grammar": 'root ::= "a" "n"?'},
    ],
)
def test_a_constrained_text_starts_as_a_trained_one_does(folder, pieces, constraint):
    lm = umbel.load(folder, **pieces)
    for completion in lm.generate("a time", n=8, seed=0, **constraint).completions:
        assert re.fullmatch("an?", completion.text)
        assert lm.tokenizer.token_bytes(completion.tokens[0]).startswith(b" ")
    assert lm.generate("a time", json_schema={"type": "boolean"}).text in ("true", "false")


def test_targets_are_tokenised_as_texts_of_their_own(folder, pieces):
    lm = umbel.load(folder, **pieces)
    scored = lm.score("a time ", ["an engine"]).completions[0]
    assert [*scored.tokens, 1] == lm.tokenizer.encode("an engine")
    with pytest.warns(umbel.UmbelWarning, match="'{'"):
        lm.score("a time", ["a {"])


def test_the_command_prints_the_output_alone_and_warns_of_dropped_characters(folder, pieces):
    command = [sys.executable, "-m", "umbel", "generate", "-m", folder, "--max-tokens", "5"]
    out, err = run(command, "a {time}\n", "--tokenizer", pieces["tokenizer"])
    assert err.startswith("umbel: warning: The tokenizer has no token for '\\n', '{', '}',")
    with pytest.warns(umbel.UmbelWarning):
        assert out == umbel.load(folder, **pieces).generate("a {time}\n", max_tokens=5).text + "\n"
