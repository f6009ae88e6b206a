"""`bad_words`: ids as transformers bans them, and texts however they are split into tokens."""

import random

import numpy as np
import pytest

import umbel
from tests.support import oracle, tiny
from tests.support.agreement import METHODS

PROMPT = tiny.random_ids(9)


def banned(lm, prompt, **options):
    """The tokens that cannot follow."""
    rows = []
    lm.generate(prompt, max_tokens=1, processors=lambda _, x: rows.append(x) or x, **options)
    return set(np.flatnonzero(np.isinf(rows[0])))


@pytest.mark.parametrize("width", [1, 3])
def test_ids_against_transformers(shared_model, llama_folder, width):
    model, words = oracle.load(llama_folder), [[tiny.EOS]]  # which both leave out
    options = {"max_tokens": 12} | ({"width": width} if width > 1 else {})
    for start, stop in (8, 10), (12, 13), (10, 13), (7, 11), (15, 17):
        made = oracle.all_tokens(
            shared_model.generate(PROMPT, bad_words=words, **options).completions[0]
        )
        words.append((PROMPT + made)[start:stop])  # so that each changes the text
        ours = shared_model.generate(PROMPT, bad_words=words, **options).completions[0]
        theirs = oracle.greedy(model, PROMPT, 12, bad_words_ids=words, num_beams=width)
        assert oracle.all_tokens(ours) == theirs != made


@pytest.mark.parametrize("tokenizer", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_just_the_tokens_that_would_complete_a_text_are_banned(tmp_path, tokenizer):
    lm, rng = umbel.load(tiny.write_llama(tmp_path, tokenizer)), random.Random(0)
    spell, plain = lm.tokenizer.token_bytes, range(len(tiny.SPECIALS), lm.tokenizer.size)
    ids, always = lm.encode(tiny.TEXT), banned(lm, [5])
    for _ in range(25):
        prompt = ids[: rng.randrange(2, len(ids))]
        text = b"".join(spell(token) for token in prompt if token in plain)
        joint = len(lm.tokenizer.decode(prompt, skip_special=True))
        words = [
            tiny.TEXT[max(joint - rng.randrange(5), 0) :][: rng.randrange(1, 6)] or "a"
            for _ in "abc"
        ]
        expected = {
            token
            for token in plain
            for word in map(str.encode, words)
            if word in text[max(len(text) + 1 - len(word), 0) :] + spell(token)
        }
        assert banned(lm, prompt, bad_words=words) == expected | always


@pytest.mark.parametrize("method", METHODS)
def test_no_method_spells_its_way_round_a_word(shared_model, method):
    pieces = [token for text in ("a", "n", "an", "猫") for token in shared_model.encode(text)]
    options = {"logit_bias": dict.fromkeys([*pieces, tiny.TURN], 12), "seed": 0, "max_tokens": 16}

    def texts(**more):
        return [c.text for c in shared_model.generate("I", **options, **method, **more).completions]

    word = next(text[i : i + 2] for text in texts() for i in range(16) if text[i : i + 2].isalpha())
    assert not any(each in text for text in texts(bad_words=[word, "猫"]) for each in (word, "猫"))


def test_special_tokens(shared_model):
    assert banned(shared_model, [5], bad_words=["<|turn|>", "</s>", [tiny.EOS]]) == {tiny.TURN}
    assert banned(shared_model, [5], bad_words=[[5, tiny.EOS]]) == {tiny.EOS}
    x, y = shared_model.encode("xy")
    assert y in banned(shared_model, [x, tiny.TURN], bad_words="xy")  # it adds no text


def test_beside_a_constraint(shared_model):
    result = shared_model.generate("I", regex="[xy]{9}", bad_words=["xx", "yy"], n=9, seed=0)
    assert {c.text for c in result.completions} <= {"xyxyxyxyx", "yxyxyxyxy"}
    with pytest.raises(umbel.OptionError, match="banned by bad_words and choices"):
        shared_model.generate("I", choices=["xy"], bad_words="y")
