"""Scores, perplexity and the sliding context, against transformers on explicit windows."""

import math

import numpy as np
import pytest
import torch

import umbel
from tests.support import oracle, tiny
from tests.support.spy import Spy
from umbel import OptionError

PROMPT = tiny.random_ids(50)


@pytest.fixture(scope="module")
def theirs(llama_folder):
    return oracle.load(llama_folder)


def windowed_rows(model, tokens, length, stride=1):
    """The log-probabilities that predict each of tokens[1:]."""
    start, rows = 0, []
    for end in range(1, len(tokens)):
        while end - start > length:
            start += stride
        rows.append(oracle.logprobs(model, tokens[start:end])[-1])
    return np.array(rows)


def windowed(model, tokens, *window):
    rows = windowed_rows(model, tokens, *window)
    return pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-4)


def test_many_continuations_cost_one_prefill(lm, theirs):
    given = [[5], [5, 6, 7], [], tiny.random_ids(40, 1)]
    spy = Spy(lm)
    result = lm.score(PROMPT, given, end=True, prompt_logprobs=True)
    assert spy.rows == [50, 1 + 3 + 40]
    for tokens, completion in zip(given, result.completions, strict=True):
        logprobs = [*completion.logprobs, completion.end_logprob]
        assert result.prompt_logprobs[1:] + logprobs == windowed(
            theirs, [*PROMPT, *tokens, tiny.EOS], 999
        )
        assert (completion.tokens, completion.end_token) == (tokens, tiny.EOS)
        assert completion.score == pytest.approx(sum(logprobs))


def test_prompts_and_continuations_of_every_form(lm, same):
    def scores(generation):
        return [completion.score for completion in generation.completions]

    a, b = lm.score("Once", [" upon", " a"]), lm.score("an", [" upon", " a"])
    assert list(map(scores, lm.score(["Once", "an"], [" upon", " a"]))) == same(
        [scores(a), scores(b)]
    )
    assert list(map(scores, lm.score(["Once", "an"], [[" upon"], [" a"]]))) == same(
        [scores(a)[:1], scores(b)[1:]]
    )
    assert scores(lm.score("Once ", ["upon", "a"])) == same(scores(a))
    assert scores(lm.score(lm.prefill("Once"), [" upon", a.completions[1].tokens])) == same(
        scores(a)
    )
    assert scores(lm.score("Once", " upon")) == same(scores(a)[:1])
    assert lm.score("", ["Once"]).prompt_tokens == [tiny.BOS]
    assert lm.score([9], ["a</s>"]).completions[0].tokens == lm.encode("a</s>")
    chat = [{"role": "user", "content": "Hi"}]
    assert scores(lm.score(chat, ["a"])) == same(
        scores(lm.score(lm.encode(chat), [lm.encode("a")]))
    )


@pytest.mark.parametrize(
    ("tokenizer", "prompt"),
    [(tiny.byte_level_tokenizer, "Once upon a a"), (tiny.sentencepiece_tokenizer, "Once upon a t")],
)
def test_scores_start_at_the_last_token_that_all_share(tmp_path, tokenizer, prompt):
    lm = umbel.load(tiny.write_llama(tmp_path, tokenizer))
    model, texts = oracle.load(tmp_path), ["ime", "nd", ".", ""]
    wholes = [lm.encode(prompt + text) for text in texts] + [[*lm.encode(prompt), 5]]
    result = lm.score(prompt, [*texts, [5]])
    assert result.prompt_tokens == lm.encode("Once upon a")
    assert [completion.text for completion in result.completions[:4]] == texts
    for whole, completion in zip(wholes, result.completions, strict=True):
        assert result.prompt_tokens + completion.tokens == whole
        rows = oracle.logprobs(model, whole)[range(len(whole) - 1), whole[1:]]
        assert completion.score == pytest.approx(rows[-len(completion.tokens) :].sum(), abs=1e-4)


def test_a_prompt_that_merges_whole_is_scored_from_bos(shared_model, same):
    merged, whole = shared_model.score("O", ["nce"]), shared_model.score("", ["Once"])
    assert merged.prompt_tokens == [tiny.BOS]
    assert merged.completions[0].logprobs == same(whole.completions[0].logprobs)


def test_sentencepiece_adds_no_space_or_bos_at_the_joint(tmp_path):
    lm = umbel.load(tiny.write_llama(tmp_path, tiny.sentencepiece_tokenizer))
    for prompt in "Once", lm.encode("Once"):
        for completion in lm.score(prompt, ["s a", " a time"]).completions:
            whole = lm.tokenizer.decode(lm.encode("Once") + completion.tokens)
            assert whole == "<s>Once" + completion.text


@pytest.mark.parametrize(
    ("prompt", "continuations", "words"),
    [
        ("a", [], "continuations"),
        ("a", [5, 6], "list of token ids"),
        ("a ", ["b", [5]], "white space"),
        ("a", [[-1]], "-1"),
        (["a", "b"], [["c"]], "2 lists"),
        ([1] * 300, [[1] * 22], "321 tokens.*320"),
    ],
)
def test_bad_continuations(shared_model, prompt, continuations, words):
    with pytest.raises(OptionError, match=words):
        shared_model.score(prompt, continuations)


@pytest.mark.parametrize(("length", "stride"), [(None, None), (100, None), (100, 33), (700, 1)])
def test_perplexity_as_the_transformers_guide_has_it(shared_model, theirs, length, stride):
    ids, window = tiny.random_ids(325 if stride == 1 else 701), min(length or 320, 320)
    total = count = done = 0
    for start in range(0, len(ids), stride or window):
        inputs = torch.tensor([ids[start : start + window]])
        labels = inputs.clone()
        labels[:, : max(done - start, 1)] = -100
        if scored := int((labels >= 0).sum()):
            total += theirs(inputs, labels=labels).loss.item() * scored
        count, done = count + scored, start + window
    actual = shared_model.perplexity(ids, context_length=length and window, stride=stride)
    assert actual == pytest.approx(math.exp(total / count), rel=1e-4)


def test_perplexity_of_text_and_of_too_little(shared_model):
    expected = shared_model.perplexity(shared_model.encode(tiny.TEXT))
    assert shared_model.perplexity([tiny.TEXT] * 2) == [expected] * 2
    with pytest.raises(OptionError, match="2 tokens"):
        shared_model.perplexity("a")


WINDOWS = [(1, 1), (40, 1), (40, 7), (40, 40), (60, 5)]


@pytest.mark.parametrize(("length", "stride"), WINDOWS)
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"n": 2},
        {"width": 3},
        {"width": 2, "groups": 2, "diversity": 1},
        {"width": 2, "temperature": 1},
    ],
)
def test_every_method_slides(shared_model, theirs, length, stride, method, same):
    options = {"context_length": length, "context_stride": stride, "prompt_logprobs": True}
    result = shared_model.generate(PROMPT, max_tokens=25, ignore_eos=True, **options, **method)
    completion = result.completions[-1]
    whole = PROMPT + completion.tokens
    assert len(whole) == 75
    assert result.prompt_logprobs[1:] + completion.logprobs == windowed(
        theirs, whole, length, stride
    )
    scored = shared_model.score(PROMPT, [completion.tokens], **options)
    assert (scored.prompt_logprobs, scored.completions[0].logprobs) == same(
        (result.prompt_logprobs, completion.logprobs)
    )


def test_sliding_passes_the_models_context_and_keeps_its_windows_out_of_the_cache(lm, theirs):
    spy, prompt = Spy(lm), tiny.random_ids(400)
    tokens = (
        lm.generate(prompt, overflow="slide", context_stride=50, max_tokens=30)
        .completions[0]
        .tokens
    )
    assert tokens[-1] == oracle.logprobs(theirs, (prompt + tokens)[150:-1])[-1].argmax()
    assert sum(spy.rows) == 300 + 20 + 271 + 8
    assert spy.settled_pages().cached == 0


def test_stopping_at_a_shorter_context(shared_model):
    options = {"context_length": 55, "overflow": "stop", "ignore_eos": True}
    assert len(shared_model.generate(PROMPT, **options).completions[0].tokens) == 5
    with pytest.raises(OptionError, match=r"100 tokens.*55"):
        shared_model.generate(PROMPT * 2, **options)
    with pytest.raises(OptionError, match="max_tokens=None"):
        shared_model.generate(PROMPT, context_length=20, max_tokens=None)
