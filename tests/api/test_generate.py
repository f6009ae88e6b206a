import math
from collections import Counter
from concurrent import futures

import numpy as np
import pytest

import umbel
from tests.support import reference, tiny
from tests.support.spy import Spy
from umbel import CapacityError, OptionError


def first(generation):
    return generation.completions[0]


def tokens_of(generation):
    return [completion.tokens for completion in generation.completions]


def test_a_completion_describes_itself(lm):
    result = lm.generate("Once upon", max_tokens=9, top_logprobs=3)
    completion = first(result)
    assert result.prompt_tokens == lm.tokenizer.encode("Once upon")
    assert result.text == lm.tokenizer.decode(completion.tokens, skip_special=True)
    assert (completion.finish_reason, completion.end_token, completion.stop_string) == (
        "length",
        None,
        None,
    )
    assert completion.score == pytest.approx(sum(completion.logprobs))
    assert [top[0].id for top in completion.top_logprobs] == completion.tokens
    assert [top[0].logprob for top in completion.top_logprobs] == completion.logprobs
    assert {len(top) for top in completion.top_logprobs} == {3}


def test_logprobs_are_the_raw_models(lm):
    options = {"temperature": 0.5, "top_k": 3, "logit_bias": {7: 50}, "repetition_penalty": 2}
    completion = first(lm.generate("Once", max_tokens=1, **options))
    raw = reference.log_softmax(lm.prefill("Once").logits)
    assert (completion.tokens, completion.logprobs) == ([7], [pytest.approx(raw[7], abs=1e-6)])


def test_seeds(lm):
    six = lm.generate("Once", n=6, seed=0, max_tokens=12)
    assert len({tuple(tokens) for tokens in tokens_of(six)}) == 6
    assert lm.generate("Once", n=6, seed=0, max_tokens=12) == six
    assert lm.generate("Once", n=64, seed=0, max_tokens=12).completions[:6] == six.completions
    assert tokens_of(lm.generate("Once", n=6, seed=1, max_tokens=12)) != tokens_of(six)
    fresh = [lm.generate("Once", temperature=1, max_tokens=12) for _ in range(2)]
    assert fresh[0].seed != fresh[1].seed
    assert lm.generate("Once", temperature=1, max_tokens=12, seed=fresh[0].seed) == fresh[0]


def test_equal_prompts_in_a_batch_differ_and_each_replays_alone(lm):
    batch = lm.generate(["Once"] * 3, temperature=1, seed=5, max_tokens=12)
    assert batch[0].seed == 5
    assert len({generation.text for generation in batch}) == 3
    assert [lm.generate("Once", temperature=1, seed=g.seed, max_tokens=12) for g in batch] == batch


@pytest.mark.parametrize(
    ("options", "greedy"),
    [
        ({}, True),
        ({"top_k": 0, "top_p": 1, "min_p": 0}, True),
        ({"top_k": -1, "top_p": 0}, True),
        ({"temperature": 0, "top_k": 50, "n": 2}, True),
        ({"temperature": 1e-8}, True),
        ({"temperature": 1e-40}, True),
        ({"top_p": 1e-9}, True),
        ({"top_k": 1}, True),
        ({"top_k": 50}, False),
        ({"top_p": 0.9}, False),
        ({"min_p": 0.01}, False),
        ({"n": 2}, False),
    ],
)
def test_when_decoding_is_greedy(shared_model, options, greedy):
    plain = first(shared_model.generate("Once", max_tokens=20, temperature=0))
    assert (
        first(shared_model.generate("Once", max_tokens=20, seed=0, **options)) == plain
    ) == greedy


def test_top_k_above_the_vocabulary_is_off(lm):
    expected = lm.generate("Once", temperature=1, seed=0)
    assert (
        lm.generate("Once", top_k=60000, seed=0)
        == lm.generate("Once", top_k=10**30, seed=0)
        == expected
    )


def test_presence_and_frequency_penalties_count_only_the_output(lm):
    options = {"presence_penalty": 0.7, "frequency_penalty": -0.9, "ignore_eos": True}
    branch, expected = lm.prefill("Once upon a time"), []
    for _ in range(30):
        logits = branch.logits
        for token, count in Counter(expected).items():
            logits[token] -= 0.7 - 0.9 * count
        expected.append(int(logits.argmax()))
        lm.advance([branch], [expected[-1:]])
    assert first(lm.generate("Once upon a time", max_tokens=30, **options)).tokens == expected
    assert first(lm.generate("Once upon a time", max_tokens=30, ignore_eos=True)).tokens != expected


def test_end_tokens(lm):
    free = first(lm.generate("Once", max_tokens=9))
    end = free.tokens[3]
    assert end not in free.tokens[:3]
    ended = first(lm.generate("Once", max_tokens=9, eos_token_id=[1, end]))
    assert (ended.tokens, ended.finish_reason, ended.end_token) == (free.tokens[:3], "stop", end)
    assert (ended.end_logprob, ended.score) == (
        free.logprobs[3],
        pytest.approx(sum(free.logprobs[:4])),
    )
    assert first(lm.generate("Once", max_tokens=9, eos_token_id=end, ignore_eos=True)) == free
    assert first(lm.generate("Once", max_tokens=9, eos_token_id=end, min_tokens=3)) == ended
    pushed = {"logit_bias": {tiny.EOS: 99}, "max_tokens": 9}
    assert len(first(lm.generate("Once", min_tokens=4, **pushed)).tokens) == 4
    assert len(first(lm.generate("Once", never_end=True, **pushed)).tokens) == 9
    assert lm.generate("Once", ignore_eos=True, **pushed).text == ""


def test_a_special_token_can_be_a_stop_string(lm):
    completion = first(lm.generate("Once", logit_bias={tiny.TURN: 99}, stop="<|turn|>"))
    assert (completion.tokens, completion.text, completion.stop_string) == (
        [tiny.TURN],
        "",
        "<|turn|>",
    )


def test_a_stop_string_can_mix_special_tokens_and_text(lm):
    script = [*lm.tokenizer.encode("a<|turn|>b<|turn|>user"), *[5] * 9]

    def recite(tokens, logits):
        return np.where(np.arange(len(logits)) == script[len(tokens) - 1], 0, -np.inf)

    for stop, text in ("<|turn|>user", "ab"), ("b<|turn|>", "a"):
        completion = first(lm.generate([7], processors=[recite], stop=stop, max_tokens=12))
        assert (completion.text, completion.stop_string) == (text, stop)


def test_a_row_that_ends_stops_costing_work(lm):
    spy = Spy(lm)
    result = lm.generate([5, 6], n=12, seed=0, max_tokens=40, eos_token_id=range(20, 60))
    lengths = [len(tokens) for tokens in tokens_of(result)]
    assert len(set(lengths)) > 4
    assert sum(spy.rows) == 2 + sum(min(length, 39) for length in lengths)


def test_an_empty_prompt_starts_from_bos(lm):
    expected = lm.generate([tiny.BOS], max_tokens=5, seed=0)
    assert lm.generate("", max_tokens=5, seed=0) == lm.generate(max_tokens=5, seed=0) == expected
    assert lm.generate(np.array([], int), max_tokens=5, seed=0) == expected
    assert lm.generate(["", [], "a"], max_tokens=5, seed=[0, 0, 0])[:2] == [expected, expected]
    assert lm.generate("", bos_token_id=9, max_tokens=0).prompt_tokens == [9]
    assert lm.generate([]) == []


def test_a_sentencepiece_continuation_keeps_its_leading_space(tmp_path):
    lm = umbel.load(tiny.write_llama(tmp_path, tiny.sentencepiece_tokenizer))
    options = {"logit_bias": {lm.tokenizer.encode("a")[-1]: 99}, "max_tokens": 2}
    assert lm.generate("Once", **options).text == " a a"
    assert lm.generate("", **options).text == "a a"


def test_padded_arrays(lm):
    rows = [[7, 0, 8], [9], [1, 0, 0, 4]]
    expected = lm.generate(rows, max_tokens=6, seed=0)
    padded = np.array([[0, 7, 0, 8], [0, 9, 0, 0], [1, 0, 0, 4]])
    mask = np.array([[0, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]])
    assert lm.generate(padded, pad_id=0, max_tokens=6, seed=0) == expected
    assert (
        lm.generate(np.where(mask, padded, -100), attention_mask=mask, max_tokens=6, seed=0)
        == expected
    )
    assert lm.generate(padded, max_tokens=0)[1].prompt_tokens == [0, 9, 0, 0]


def test_numpy_values_and_none_are_ordinary_options(lm):
    odd = {"top_k": np.int64(5), "temperature": np.float32(0.5), "stop": ("zz",), "top_p": None}
    expected = lm.generate([3, 4], top_k=5, temperature=0.5, stop="zz", seed=1)
    assert lm.generate([np.int32(3), 4], seed=np.uint8(1), **odd) == expected


def test_max_tokens_of_zero_and_none(lm):
    nothing = lm.generate("Once upon", max_tokens=0, n=2, prompt_logprobs=True)
    assert [(c.text, c.finish_reason) for c in nothing.completions] == [("", "length")] * 2
    assert nothing.prompt_logprobs[0] is None
    assert len(nothing.prompt_logprobs) == len(nothing.prompt_tokens)
    assert (
        len(first(lm.generate([5] * 20, max_tokens=None, ignore_eos=True)).tokens)
        == tiny.CONTEXT - 20
    )


@pytest.mark.parametrize("scored", [False, True])
def test_a_full_cache_hit(lm, scored):
    cold, warm = (
        lm.generate(tiny.random_ids(64), max_tokens=5, prompt_logprobs=scored) for _ in "12"
    )
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 0 if scored else 63)
    assert (cold.completions, cold.prompt_logprobs) == (warm.completions, warm.prompt_logprobs)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2.5},
        {"top_k": "5"},
        {"top_k": True},
        {"top_k": -2},
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": True},
        {"top_p": 1.5},
        {"n": 0},
        {"max_tokens": -1},
        {"seed": 2**64},
        {"seed": [1, 2]},
        {"stop": ""},
        {"stop": [3]},
        {"eos_token_id": tiny.VOCAB},
        {"bos_token_id": -1},
        {"logit_bias": {tiny.VOCAB: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": dict.fromkeys(range(tiny.VOCAB), -math.inf)},
        {"repetition_penalty": 0},
        {"top_logprobs": tiny.VOCAB + 1},
        {"min_tokens": 200},
        {"speculate": 65},
        {"speculate": True},
        {"pad_id": 0},
        {"num_beams": 4},
    ],
)
def test_a_wrong_option_is_refused_by_name(shared_model, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        shared_model.generate("Once", **options)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([-1], {}, "-1 is not a token id"),
        ([1, tiny.VOCAB], {}, "351 is not a token id"),
        (np.array([1.0]), {}, "1.0 is not a token id"),
        ([True], {}, "True is not a token id"),
        (np.zeros((1, 2, 2), int), {}, "is not a token id"),
        (b"bytes", {}, "A prompt is"),
        (None, {}, "A prompt is"),
        (["a", 5], {}, "Prompt 1: A prompt is"),
        ([1] * 321, {}, "321 tokens.*320"),
        ([[1, 2, 3]], {"attention_mask": [[1, 0, 1]]}, "between 1s"),
        ([[1, 2, 3]], {"attention_mask": [[1, 1]]}, "3 zeros and ones"),
        ([[1], [2]], {"attention_mask": [[1]]}, "2 rows"),
        ([[1]], {"attention_mask": [[1]], "pad_id": 0}, "Give one"),
    ],
)
def test_a_wrong_prompt(shared_model, prompt, options, words):
    with pytest.raises(OptionError, match=words):
        shared_model.generate(prompt, **options)


def test_one_failure_stops_its_batch_and_frees_the_pages(llama_folder):
    lm = umbel.load(llama_folder, cache_memory="100KB")
    spy = Spy(lm)
    with pytest.raises(CapacityError, match="cache_memory"):
        lm.generate([[1], [1] * 300], ignore_eos=True)
    assert spy.settled_pages().held == 0
    assert len(spy.batches) < 50


def test_a_cancelled_future_is_done_for_those_who_wait_for_several(lm):
    endless = lm.submit("a", max_tokens=10**9, ignore_eos=True, overflow="slide")
    assert endless.cancel()
    assert futures.wait([endless], timeout=0).done == {endless}
    assert endless.cancelled()
