"""GPT-Neo, Pythia and T5 on their real weights, against transformers."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import umbel
from tests.real_models.test_against_transformers import TEXT
from tests.support import oracle

pytestmark = pytest.mark.hub

FLAN = "google/flan-t5-small"
QUESTION = "translate English to German: The house is wonderful, and the garden is large."


def test_gpt_neo_within_and_beyond_its_window():
    lm = umbel.load("EleutherAI/gpt-neo-125m")
    theirs = oracle.load(lm.info.folder)
    for prompt in TEXT, " ".join([TEXT] * 4):
        result = lm.generate(prompt, max_tokens=12, prompt_logprobs=True)
        ids, completion = result.prompt_tokens, result.completions[0]
        assert oracle.all_tokens(completion) == oracle.greedy(theirs, ids, 12)
        expected = oracle.logprobs(theirs, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
        assert_allclose(result.prompt_logprobs[1:], expected, rtol=0, atol=1e-3)
    assert len(ids) > 256 + 64


def test_pythia_from_float16():
    lm = umbel.load("EleutherAI/pythia-70m")
    result = lm.generate(TEXT, max_tokens=24)
    expected = oracle.greedy(oracle.load(lm.info.folder), result.prompt_tokens, 24)
    assert oracle.all_tokens(result.completions[0]) == expected


@pytest.fixture(scope="module")
def flan():
    with umbel.load(FLAN) as lm:
        yield lm, oracle.load(lm.info.folder)


@pytest.mark.parametrize("prompt", [QUESTION, "summarize: " + " ".join([TEXT] * 6)], ids=len)
def test_flan_t5_greedy_and_beams(flan, prompt):
    lm, theirs = flan
    result = lm.generate(prompt, max_tokens=24)
    ids, tokens = result.prompt_tokens, oracle.all_tokens(result.completions[0])
    assert tokens == oracle.greedy(theirs, ids, 24)
    expected = oracle.logprobs(theirs, [0, *tokens[:-1]], source=ids).max(-1)
    logprobs = result.completions[0].logprobs
    assert_allclose(logprobs, expected[: len(logprobs)], rtol=0, atol=1e-3)
    assert not result.text.startswith(" ")
    oracle.assert_same_beams(lm, theirs, ids, width=4, n=4, max_tokens=20, ends=[1])


def test_flan_t5_in_float16_is_close_to_float32(flan):
    exact = flan[0].generate(QUESTION).completions[0]
    rounded = umbel.load(FLAN, dtype="float16").generate(QUESTION).completions[0]
    assert rounded.tokens == exact.tokens
    assert_allclose(rounded.logprobs, exact.logprobs, rtol=0, atol=0.02)


def test_flan_t5_with_constraints(flan):
    lm, prompt = flan[0], "Is this review positive or negative? The film was a joy."
    assert lm.generate(prompt, choices=["negative", "positive"]).text == "positive"
    assert lm.generate(prompt, regex="(nega|posi)tive").text == "positive"
    # It has no token for a snowman, and its unknown token is special.
    assert lm.tokenizer.encode_marked(["a ☃", 1]).count(2) == 1
    with pytest.raises(umbel.OptionError, match="cannot spell"):
        lm.generate(prompt, json_schema={"type": "object"})


def test_t5s_two_tokenizer_files_agree(flan, tmp_path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download(FLAN, "spiece.model"), tmp_path)
    pieces, whole = umbel.load(FLAN, tokenizer=tmp_path).tokenizer, flan[0].tokenizer
    for text in TEXT, "The<extra_id_0> walks":
        assert pieces.encode(text) == whole.encode(text)
    assert 1 not in whole.encode("a </s> b", parse_special=False)[:-1]
