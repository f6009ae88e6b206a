import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.reply_formats import FAMILIES, TOOLS, VOCABULARIES, model
from umbel import OptionError
from umbel.decoding.constraints import allowed
from umbel.decoding.grammar_text import grammar_text
from umbel.text.replies.grammar import reply_grammar

every_family = pytest.mark.parametrize("name", FAMILIES)
every_vocabulary = pytest.mark.parametrize("vocabulary", VOCABULARIES)
THINKERS = [name for name, family in FAMILIES.items() if "{{ r }}" in family.reply]
AGE = {"type": "object", "properties": {"age": {"enum": [7, 8]}}, "required": ["age"]}
AGE |= {"additionalProperties": False}
GET = "get", {}


def start(lm, tools=TOOLS, prefill="", schema=None, **options):
    parser = lm.parser(tools, prefill, structured=schema is not None)
    answer = schema and grammar_text("json_schema", schema)
    grammar = reply_grammar(parser, lm.ends, answer=answer, **options)
    return parser, lm.compiler.matcher("tools", grammar)


def allows(lm, text, **options):
    matcher = start(lm, **options)[1]
    try:
        for token in lm.cut(text)[:-1]:
            matcher.push(token)
    except OptionError:
        return False
    return matcher.valid


def walk(lm, parser, matcher, seed, budget=3, most=600):
    """A model that knows nothing, but likes to write marks and to close what is open."""
    generator, parser, matcher = random.Random(seed), parser.fork(), matcher.fork()
    words = [*lm.family.marks, *lm.family.ends * 12, *'"}],1\n', "\n</parameter>", "</function>"]
    liked, plan = [lm.tokenizer.encode(word) for word in words], []
    for _ in range(most):
        mask = np.frombuffer(allowed(matcher, lm.ends), np.uint8)
        bits = np.unpackbits(mask, bitorder="little")[: lm.tokenizer.size]
        if not plan or not bits[plan[0]]:
            open_to_it = [tokens for tokens in liked if bits[tokens[0]]]
            anything = [int(generator.choice(bits.nonzero()[0]))]
            plan = (
                generator.choice(open_to_it)
                if open_to_it and generator.random() < 0.6
                else anything
            )
        token, *plan = plan
        if parser.reasoning_tokens >= budget and (closing := parser.closing_token()) is not None:
            token, plan = closing, []
        if token in lm.ends:
            parser.finish(token)
            return parser
        matcher.push(token)
        parser.push(token)
    return None


def check_walks(lm, tools, count):
    begun = start(lm, tools, required=True)
    ended = [parser for seed in range(count) if (parser := walk(lm, *begun, seed))]
    assert len(ended) >= count / 2
    for parser in ended:
        assert parser.calls
        assert not parser.content
        for tool, arguments in parser.calls:
            jsonschema.validate(json.loads(arguments), tools[tool])


@every_family
@every_vocabulary
def test_whatever_the_mask_allows_is_calls_that_fit_their_schemas(name, vocabulary):
    check_walks(model(name, vocabulary), TOOLS, 6)


VALUES = [
    {},
    {"type": ["integer", "string"], "maxLength": 2},
    {"const": {"b": [1, "x"], "a b": None}},
    {"type": "string", "format": "date"},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "x"}], "items": False},
    {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {"allOf": [AGE, {"description": "An age"}]},
    {"anyOf": [{"$ref": "#"}, {"enum": [1.5, "true", False]}]},
]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize("value", VALUES, ids=json.dumps)
def test_arguments_that_are_not_json_are_held_too(name, value):
    schema = {"type": "object", "properties": {"x y": value}, "required": ["x y"]}
    check_walks(model(name), {"f": schema | {"additionalProperties": False}}, 4)


@every_family
@every_vocabulary
def test_a_call_that_begins_in_free_text_is_held(name, vocabulary):
    lm = model(name, vocabulary)
    text = "Hi" * lm.family.mixes
    assert allows(lm, lm.written("", text, [("get-weather", {"city": "Oslo"})]))
    for wrong in ("other", {}), ("get-weather", {}), ("get-weather", {"city": "Oslo", "days": 0}):
        assert not allows(lm, lm.written("", text, [wrong]))


@every_family
@every_vocabulary
def test_choices_of_tools(name, vocabulary):
    lm, one = model(name, vocabulary), {"get": TOOLS["get"]}
    text, call, calls = (
        lm.written(content="Hi"),
        lm.written(calls=[GET]),
        lm.written(calls=[GET] * 2),
    )
    assert allows(lm, text, tools={})
    assert not allows(lm, call, tools={})
    assert not allows(lm, text, tools=one, required=True)
    assert allows(lm, call, tools=one, required=True, parallel=False)
    if lm.family.most_calls > 1:
        assert allows(lm, calls, tools=one)
        assert not allows(lm, calls, tools=one, parallel=False)


@every_family
@every_vocabulary
def test_a_schema_holds_the_answer_after_the_reasoning(name, vocabulary):
    lm, one = model(name, vocabulary), {"get": TOOLS["get"]}
    assert allows(lm, lm.written("Hm.", '{"age": 7}'), tools=one, schema=AGE)
    call = "<|python_tag|>" * (name == "llama3") + lm.written(calls=[GET]).lstrip(
        "\n" * (name == "hermes")
    )
    assert allows(lm, call, tools=one, schema=AGE)
    begun = start(lm, {}, schema=AGE)
    for seed in range(3):
        jsonschema.validate(json.loads(walk(lm, *begun, seed).content), AGE)


@pytest.mark.parametrize("name", THINKERS)
@every_vocabulary
def test_the_closing_tokens_end_the_reasoning_between_characters(name, vocabulary):
    lm = model(name, vocabulary)
    parser = lm.parser(prefill=lm.written("@").partition("@")[0])
    parser.push(*b"a<\xc3")
    assert parser.closing_token() is None
    assert parser.reasoning_tokens == 3
    parser.push(0xA9)
    closing = []
    while (token := parser.closing_token()) is not None and len(closing) < 20:
        parser.push(token)
        closing.append(token)
    assert lm.tokenizer.decode(closing) in ("</think>", "[/THINK]", "<channel|>", "<|end|>")
    assert not parser.is_reasoning
    assert parser.reasoning == "a<é"


def test_a_keyword_that_cannot_be_held_is_named():
    lm = model("gemma4")
    tools = {"f": {"properties": {"to": {"type": "string", "format": "duration"}}}}
    with pytest.warns(Warning, match="cannot be held to format in the tool 'f'"):
        start(lm, tools)
    with pytest.raises(OptionError, match="cannot be held to format"):
        start(lm, tools, strict=["f"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"$ref": "#/$defs/missing"}, "not in its tool's schema"),
        ({"$ref": "#/properties/x"}, "refers to itself"),
        ({"type": "integer", "enum": ["a"]}, "no value fits"),
        ({"type": "text"}, "text"),
        ({"type": "object", "properties": 5}, "schema"),
        ({"type": "string", "minLength": "a"}, "tools"),
        ({"type": "string", "pattern": "("}, "tools"),
        (7, "schema"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_bad_schemas_are_refused(name, value, message):
    with pytest.raises(OptionError, match=message):
        start(model(name), {"f": {"properties": {"x": value}}})


def test_a_last_message_cannot_stop_inside_a_call():
    with pytest.raises(OptionError, match="continue_final_message"):
        start(model("hermes"), prefill='<tool_call>{"name"')
