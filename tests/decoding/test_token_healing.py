"""`token_healing`: the last token is drawn again, from those that start with its text."""

import json
import re
import warnings

import numpy as np
import pytest

import umbel
from tests.support import hub_models, replying, tiny
from tests.support.agreement import METHODS

PROMPTS = ["Once upon a ", "Once upon a t", "a", 'He said "', "a\\", "a\n"]


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def model(request, tmp_path_factory, backend):
    with umbel.load(tiny.write_llama(tmp_path_factory.mktemp("heal"), request.param)) as lm:
        yield lm


@pytest.mark.parametrize("method", METHODS)
def test_it_is_a_mask_on_the_first_token_and_the_text_leaves_out_the_prompts(model, method, same):
    spell, options = model.tokenizer.token_bytes, {"max_tokens": 3, "seed": 0} | method
    for prompt in PROMPTS[:3]:
        *rest, last = model.encode(prompt)
        rest = rest or [tiny.BOS]
        fits = [t > tiny.TURN and spell(t).startswith(spell(last)) for t in range(tiny.VOCAB)]

        def mask(tokens, logits, rest=rest, fits=fits):
            return np.where(fits, logits, -np.inf) if tokens == rest else logits

        expected = model.generate(rest, processors=mask, **options).completions
        stream = model.stream(prompt, token_healing=True, **options)
        events, result = list(stream), stream.result()
        assert (result.prompt_tokens, result.healed_token) == (rest, last)
        for index, (ours, theirs) in enumerate(zip(result.completions, expected, strict=True)):
            assert (ours.tokens, ours.logprobs) == same((theirs.tokens, theirs.logprobs))
            assert prompt + ours.text == model.tokenizer.decode(
                rest + ours.tokens, skip_special=True
            )
            assert "".join(e.text for e in events if e.index == index) == ours.text


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choices": ["ime", "here", ""]}, "ime|here|"),
        ({"regex": "[a-m]{3}"}, "[a-m]{3}"),
        ({"grammar": 'start: "i" "me"?'}, "i|ime"),
        ({"json_schema": {"enum": [1, "a"]}}, r'\s*(1|"a")\s*'),
    ],
)
def test_a_constraint_is_on_the_new_text(model, constraint, pattern):
    prompts, methods = PROMPTS * 2, [METHODS[1]] * len(PROMPTS) + [METHODS[2]] * len(PROMPTS)
    results = model.generate(prompts, token_healing=True, seed=0, per_prompt=methods, **constraint)
    for prompt, result in zip(prompts, results, strict=True):
        for each in result.completions:
            assert re.fullmatch(pattern, each.text)
            whole = result.prompt_tokens + each.tokens
            assert model.tokenizer.decode(whole, skip_special=True) == prompt + each.text


def test_what_the_prompt_had_is_no_stop_string_repeat_or_bad_word(model):
    for each in {"stop": "x"}, {"no_repeat_ngram": 1}, {"bad_words": "x"}:
        (made,) = model.generate("a xx", token_healing=True, max_tokens=1, **each).completions
        assert (made.text, made.finish_reason) == ("", "length")


def test_ids_and_branches_are_healed_too(model, same):
    expected = model.generate(PROMPTS[1], token_healing=True, max_tokens=4).completions
    for prompt in model.encode(PROMPTS[1]), model.prefill(PROMPTS[1]):
        assert model.generate(prompt, token_healing=True, max_tokens=4).completions == same(
            expected
        )


@pytest.mark.parametrize("prompt", ["", "a</s>", "a 龘", replying.QUESTION])
def test_only_the_callers_own_plain_text_is_taken_back(model, prompt, same):
    healed, plain = (model.generate(prompt, token_healing=on, max_tokens=3) for on in (True, False))
    assert (healed.healed_token, healed.completions) == (None, same(plain.completions))


def test_a_reply_that_is_continued(tmp_path):
    lm = umbel.load(replying.write_model(tmp_path))
    begun = [*replying.QUESTION, {"role": "assistant", "content": "Once upon a"}]
    options = {"continue_final_message": True, "token_healing": True, "max_tokens": 99}
    (word,) = lm.encode(" and")
    first = {"logit_bias": {word: 50}, "max_tokens": 1}
    for more in {}, {"tools": replying.TOOLS}, {"stop": "d"}:
        (reply,) = lm.generate(begun, **options | first | more).completions
        assert (reply.tokens, reply.content) == ([word], "n" if "stop" in more else "nd")
    (reply,) = lm.generate(begun, json_schema={"type": "boolean"}, **options).completions
    assert json.loads(reply.content) in (True, False)
    for nothing in "", [{"type": "text", "text": ""}]:  # so the last token is the template's
        begun[-1]["content"] = nothing
        assert lm.generate(begun, **options | first).healed_token is None


def test_a_last_space_gets_a_warning_that_names_it(model):
    with pytest.warns(umbel.UmbelWarning, match="token_healing"):
        model.generate("Once ", max_tokens=1)
    with warnings.catch_warnings(action="error"):
        model.generate(["Once", "Once\n", model.encode("Once ")], max_tokens=1)
        model.generate("Once ", max_tokens=1, token_healing=True)
        model.score("Once ", ["upon"])


def test_a_model_with_an_encoder_refuses_it(tmp_path):
    hub_models.save(hub_models.t5(), tmp_path)
    with pytest.raises(umbel.OptionError, match=r"token_healing.*encoder"):
        umbel.load(tmp_path).generate("a", token_healing=True)
