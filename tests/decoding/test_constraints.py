"""A random model has no wish to follow a format, so whatever it gets right is the mask's doing."""

import json
import re
from collections.abc import Callable
from typing import Literal

import jsonschema
import pydantic
import pytest

import umbel
from tests.support import tiny
from umbel import OptionError


class Plant(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    name: str = pydantic.Field(max_length=5)
    petals: int = pydantic.Field(ge=3, le=12)
    kind: Literal["herb", "café 猫"]


CHOICES = ["a", "a b", " /.*\\", '"猫"\n', "</s>"]
VALID = {
    "json_schema": (Plant, Plant.model_validate_json),
    "regex": (
        r" ?[0-9]{2}/[a-cé]{1,3}",
        lambda text: re.fullmatch(r" ?[0-9]{2}/[a-cé]{1,3}", text),
    ),
    "choices": (CHOICES, CHOICES.__contains__),
    "grammar": ('start: "(" start ")" | /[xy]/', lambda text: re.fullmatch(r"\(*[xy]\)*", text)),
}
METHODS = {
    "greedy": {},
    "sampling": {"n": 8, "temperature": 2},
    "entmax": {"n": 4, "entmax": 1.2},
    "beams": {"width": 4, "n": 3, "length_penalty": 0},
    "diverse": {"width": 4, "n": 3, "groups": 2, "diversity": 2, "length_penalty": 0},
    "stochastic": {"width": 4, "n": 3, "temperature": 1},
}


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def model(request, tmp_path_factory, backend):
    return umbel.load(tiny.write_llama(tmp_path_factory.mktemp("model"), request.param))


@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize("method", METHODS)
def test_every_completion_is_valid(model, name, method):
    value, is_valid = VALID[name]
    for result in model.generate(
        ["", "Once"], seed=0, max_tokens=None, **{name: value}, **METHODS[method]
    ):
        for completion in result.completions:
            assert is_valid(completion.text), completion.text
            assert (completion.finish_reason, completion.end_token) == ("stop", tiny.EOS)


def test_a_schema_as_a_dict_or_as_json(model):
    schema = {"type": "array", "items": {"enum": [1, None, "x"]}, "minItems": 2, "maxItems": 3}
    result = model.generate("a", json_schema=schema, n=5, seed=0, max_tokens=None)
    for completion in result.completions:
        jsonschema.validate(json.loads(completion.text), schema)
    assert (
        model.generate("a", json_schema=json.dumps(schema), n=5, seed=0, max_tokens=None) == result
    )


def test_gbnf(model):
    assert model.generate("a", grammar='root ::= "o" ("n" | "f")').text in ("on", "of")


def test_beams_give_each_text_once(model):
    result = model.beam_search("a", choices=["Once upon", "a time", "an umbel"], width=32, n=9)
    assert sorted(c.text for c in result.completions) == ["Once upon", "a time", "an umbel"]


def test_beams_rank_choices_as_scoring_does(model):
    choices = ["", " a", " a time", " Once", " upon", " umbel"]
    beams = model.beam_search("a", choices=choices, width=6, n=6, length_penalty=0).completions
    scored = model.score(model.encode("a"), choices, end=True).completions
    assert [c.text for c in beams] == [c.text for c in sorted(scored, key=lambda c: -c.score)]


def test_a_valid_text_is_kept_however_unlikely_its_end_token(shared_model):
    options = {"regex": "q|[a-p]{9}", "width": 2, "n": 2, "length_penalty": 0}
    bias = {shared_model.encode("q")[0]: 20, tiny.EOS: -30}
    assert shared_model.beam_search("a", logit_bias=bias, **options).text == "q"


def test_thousands_of_choices_and_those_long_enough(shared_model):
    choices = [f"q{number}" for number in range(5000)]
    assert shared_model.generate("a", choices=choices).text in choices
    assert shared_model.generate("a", choices=["q", "zqzq"], min_tokens=3).text == "zqzq"


def test_the_reason_says_whether_the_text_is_whole(shared_model):
    for max_tokens, reason in (2, "length"), (3, "stop"):
        result = shared_model.generate("a", regex="[qz]{3}", max_tokens=max_tokens)
        assert result.completions[0].finish_reason == reason


def test_an_ordinary_token_as_the_end_token_cannot_end_the_text_early(shared_model):
    (q,) = shared_model.encode("q")
    result = shared_model.generate("a", regex="[qz]{3}", eos_token_id=q, logit_bias={q: 99})
    assert (result.text, result.completions[0].end_token) == ("zzz", q)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"regex": "[a-"}, "regex.*unclosed"),
        ({"regex": "(?=a)"}, "regex.*look-around"),
        ({"json_schema": {"type": "flower"}}, "json_schema.*flower"),
        ({"json_schema": {"type": "array", "minItems": "a"}}, "json_schema.*minItems"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "json_schema"),
        ({"json_schema": {"enum": [object()]}}, "json_schema"),
        ({"json_schema": "{"}, "json_schema"),
        ({"grammar": "start: missing"}, "grammar.*missing"),
        ({"grammar": "nonsense"}, "grammar"),
        ({"choices": []}, "choices"),
        ({"choices": "ab"}, "choices"),
        ({"choices": ["a"], "regex": "a"}, "regex and choices"),
        ({"choices": ["a"], "never_end": True}, "choices.*never_end"),
        ({"choices": ["a"], "ignore_eos": True}, "choices.*ignore_eos"),
        ({"choices": ["a"], "min_tokens": 5}, "choices has min_tokens=5"),
        ({"regex": "a", "min_tokens": 5}, "banned by regex and min_tokens"),
        ({"json_schema": pydantic.create_model("M", f=(Callable, ...))}, "json_schema"),
    ],
)
@pytest.mark.parametrize("method", ["generate", "beam_search"])
def test_bad_constraints(shared_model, method, options, words):
    with pytest.raises(OptionError, match=words):
        getattr(shared_model, method)("a", **options)


@pytest.mark.parametrize("rule", ["r", "R"])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(lm, rule):
    chain = [f"{rule}{i}:{'(' * 25}{rule}{i + 1}{')' * 25}" for i in range(2000)]
    grammar = "\n".join([f"start: {rule}0", *chain, f'{rule}2000: "end"'])
    assert lm.generate("a", grammar=grammar).text == "end"
