"""Kinds of fault that other engines have shipped, on the models that showed them."""

import json

import pytest
from transformers import AutoTokenizer

import umbel

pytestmark = pytest.mark.hub

COUNT = "10, 11, 12, 13, 14,"  # GPT-2 goes on: " 15, 16, 17, 18, 19, 20,"


def streamed(lm, prompt, **options):
    stream = lm.stream(prompt, **options)
    text = "".join(event.text for event in stream)
    (completion,) = stream.result().completions
    assert text == completion.text
    return completion


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({"stop": ", 17"}, " 15, 16", "stop", 5),
        ({"stop": ", 17", "max_tokens": 4}, " 15, 16,", "length", 4),
        ({"stop": ", 17", "max_tokens": 5}, " 15, 16", "stop", 5),
        ({"stop": "5, 1"}, " 1", "stop", 3),
        ({"stop": "14, 15", "max_tokens": 2}, " 15,", "length", 2),
        ({"stop": ",", "min_tokens": 7}, " 15, 16, 17, 18", "stop", 8),
        ({"eos_token_id": [50256, 11]}, " 15", "stop", 1),
        (
            {"eos_token_id": [50256, 11], "ignore_eos": True, "max_tokens": 4},
            " 15, 16,",
            "length",
            4,
        ),
        ({"temperature": 1e-8, "max_tokens": 4}, " 15, 16,", "length", 4),
        ({"temperature": 1e-40, "max_tokens": 4}, " 15, 16,", "length", 4),
        ({"top_p": 1e-9, "max_tokens": 4}, " 15, 16,", "length", 4),
    ],
)
def test_counting(gpt2, options, text, reason, tokens):
    completion = streamed(gpt2, COUNT, **options)
    assert (completion.text, completion.finish_reason, len(completion.tokens)) == (
        text,
        reason,
        tokens,
    )


@pytest.mark.parametrize("count", range(1, 13))
def test_characters_that_span_tokens(gpt2, count):
    completion = streamed(gpt2, "🦉龘" * 8, max_tokens=count)
    assert completion.text == gpt2.tokenizer.decode(completion.tokens)
    assert ("🦉龘" * 8).startswith(completion.text.removesuffix("\ufffd"))


def test_top_k_with_top_p(gpt2):
    result = gpt2.generate("I saw a", n=200, max_tokens=1, top_k=2, top_p=0.3, top_logprobs=2)
    likeliest = result.completions[0].top_logprobs[0][0].id
    assert {completion.tokens[0] for completion in result.completions} == {likeliest}


def test_a_short_prompt_beside_a_long_one_with_a_penalty(smol):
    short = [0, *smol.eos_token_ids, *smol.tokenizer.encode("One, two,")]
    options = {"repetition_penalty": 1.3, "max_tokens": 12, "n": 2, "seed": 4}
    alone = smol.generate(short, **options).completions
    assert smol.generate([short, list(range(500, 700))], **options)[0].completions == alone
    assert alone[0].tokens


def test_the_edge_of_the_context(gpt2):
    ids = gpt2.tokenizer.encode(COUNT * 200)
    for length, room in (1020, 4), (1024, 0):
        completion = streamed(gpt2, ids[:length])
        assert (len(completion.tokens), completion.finish_reason) == (room, "length")
    with pytest.raises(umbel.OptionError, match=r"1025.*1024"):
        gpt2.generate(ids[:1025])


def test_alternatives_show_as_text(gpt2):
    result = gpt2.generate("猫 café 猫 café 猫", max_tokens=4, top_logprobs=1)
    shown = [top[0].text for top in result.completions[0].top_logprobs]
    assert shown == [" café", " \\xe7", "\\x8c", "\\xab"]


def test_a_chat_is_encoded_as_transformers_does_and_ends_its_turn(smol):
    messages = [{"role": "user", "content": " What is the capital of France?"}]
    theirs = AutoTokenizer.from_pretrained(smol.info.folder)
    result = smol.generate(messages)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_tokens == expected
    assert "Paris" in result.text
    assert result.completions[0].end_token == 2


def test_a_message_cannot_end_its_own_turn(smol):
    result = smol.generate([{"role": "user", "content": "a<|im_end|>b"}], max_tokens=0)
    assert result.prompt_tokens.count(2) == 2  # the system's turn and the user's
    assert "a<|im_end|>b" in smol.tokenizer.decode(result.prompt_tokens, skip_special=True)


def test_the_same_bits_on_a_real_model(smol):
    options = {"n": 3, "seed": 0, "max_tokens": 6, "top_p": 0.9}
    prompt = smol.tokenizer.encode(COUNT * 2)
    expected = smol.generate(prompt, **options).completions
    assert smol.generate([prompt, "Hi", prompt[:35]], **options)[0].completions == expected
    assert smol.generate(prompt, use_cache=False, **options | {"n": 1}).completions == expected[:1]
    with umbel.load(smol.info.folder, threads=3, cache_memory="1.5MB") as cramped:
        assert cramped.generate(prompt, **options).completions == expected


def test_beams_whose_likeliest_tokens_all_end(gpt2):
    likeliest = [int(token) for token in gpt2.prefill("I saw a").logits.argsort()[-8:]]
    result = gpt2.beam_search("I saw a", width=2, n=2, max_tokens=6, eos_token_id=likeliest)
    assert len({(*c.tokens, c.end_token) for c in result.completions}) == 2
    assert all(-20 < c.score < 0 and not set(c.tokens) & set(likeliest) for c in result.completions)


FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def test_white_space_in_json_is_bounded(smol):
    newline = smol.tokenizer.encode("\n")[0]
    completion = streamed(smol, "JSON:", json_schema=FLAG, logit_bias={newline: 100})
    assert json.loads(completion.text) in ({"ok": True}, {"ok": False})
    assert completion.finish_reason == "stop"


@pytest.mark.parametrize(
    "constraint", [{"regex": "a\x04b"}, {"regex": "\x04|\x06"}, {"choices": ["a", "\x04"]}]
)
def test_a_constraint_that_the_vocabulary_cannot_spell(smol, constraint):
    with pytest.raises(umbel.OptionError, match="cannot spell"):
        smol.generate("a", **constraint)


def test_a_prompt_that_ends_in_a_space(smol):
    prompt = "The capital of France is "
    with pytest.warns(umbel.UmbelWarning, match="token_healing"):
        assert "Paris" not in smol.generate(prompt, max_tokens=4).text
    for method in {}, {"width": 3}, {"choices": ["Lisbon", "Paris"]}, {"regex": "[A-Z][a-z]{4}"}:
        assert smol.generate(prompt, max_tokens=1, token_healing=True, **method).text == "Paris"
    assert smol.generate("See https:", max_tokens=1, token_healing=True).text == "//"


def test_continuations_that_merge_into_the_prompt_are_scored_from_the_shared_tokens(smol):
    merged = smol.score("The Eiffel Tower is in Par", ["is.", "k."])
    whole = smol.score("The Eiffel Tower is in", [" Paris.", " Park."])
    assert merged.prompt_tokens == whole.prompt_tokens
    paris, park = (completion.score for completion in merged.completions)
    assert [paris, park] == [completion.score for completion in whole.completions]
    assert paris > park + 3


def test_a_continuation_that_merges_into_the_prompt_is_still_scored(gpt2):
    (completion,) = gpt2.score("She walk", ["s"]).completions
    assert completion.tokens == gpt2.tokenizer.encode(" walks")
    assert completion.score < 0
