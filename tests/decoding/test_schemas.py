"""Schemas that llguidance does not take as they are. jsonschema and pydantic are the oracles."""

import dataclasses
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from umbel import OptionError, UmbelWarning
from umbel.decoding.grammar_text import grammar_text
from umbel.openai_api.fields import options_of
from umbel.options import Options
from umbel.schemas import arguments_schema, maskable

BYTES = LLTokenizer("byte")


def mask_of(schema):
    start = LLMatcher(BYTES, grammar_text("json_schema", schema), log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


V4, V1 = "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"
HELD = [
    (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        [{"kind": "dog"}, {"kind": "cat", "friend": {"kind": "cat"}}],
        [{}, {"kind": "cow"}, {"kind": "cat", "friend": {}}],
    ),
    (dict[Colour, int], [{}, {"blue": 1}, {"red": 1, "blue": 2}], [{"green": 1}, {"red": "a"}]),
    (dict[Annotated[str, Field(pattern="^a+$")], int], [{"aa": 1}], [{"a": "b"}]),
    (UUID4, [V4], [V1, "a"]),
    (uuid.UUID, [V4, V1], ["a"]),
    (Path, ["/a b"], [1]),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [0, -(2**62), 9 * 10**18], [2**63]),
    (Annotated[float, Field(ge=0, le=1.7e308)], [0.5], [-1]),
]


@pytest.mark.parametrize(("kind", "good", "bad"), HELD)
def test_pydantics_types_are_held_whole(kind, good, bad):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    accepts = mask_of(schema)
    assert not maskable(schema).left_out
    assert schema == adapter.json_schema()
    for text in map(json.dumps, good):
        adapter.validate_json(text)
        assert accepts(text), text
    for text in map(json.dumps, bad):
        with pytest.raises(pydantic.ValidationError):
            adapter.validate_json(text)
        assert not accepts(text), text


def test_one_of_an_integer_and_a_reference():
    branches = [{"type": "integer"}, {"$ref": "#/$defs/a"}]
    schema = {"oneOf": branches, "$defs": {"a": {"type": "object"}}}
    assert list(map(mask_of(schema), ["1", "{}", '"a"'])) == [True, True, False]
    assert not maskable(schema).left_out


@pytest.mark.parametrize(
    ("schema", "keyword", "text"),
    [
        (TypeAdapter(set[str]).json_schema(), "uniqueItems", '["a"]'),
        ({"properties": {"not": {"not": {"const": 1}}}}, "not", '{"not": 2}'),
        ({"type": "string", "format": "isbn"}, "format 'isbn'", '"a"'),
        ({"type": "string", "pattern": "(?=a)a"}, "pattern", '"a"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", "0.5"),
        ({"oneOf": [{"const": 1}, {}]}, "oneOf", "2"),
        ({"properties": {"a": {}}, "minProperties": 1}, "minProperties", '{"a": 1}'),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames", '{"a": 1}'),
    ],
)
def test_what_no_mask_can_hold(shared_model, schema, keyword, text):
    assert mask_of(schema)(text)
    with pytest.warns(UmbelWarning, match=f"No mask can hold {keyword}"):
        shared_model.generate("a", json_schema=schema, max_tokens=0)
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    with pytest.raises(OptionError, match=f"response_format is strict.*{keyword}"):
        options_of({"response_format": strict})
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"a": schema}}}
    with pytest.raises(OptionError, match=f"f in tools is strict.*{keyword}"):
        shared_model.generate([{"role": "user", "content": "a"}], tools=[tool])


@pytest.mark.parametrize(
    "bounds",
    [
        {"maximum": 0.99},
        {"minimum": 0, "exclusiveMaximum": 0.991},
        {"minimum": 0.15, "maximum": 0.255},
        {"exclusiveMinimum": -0.99, "maximum": -0.11},
        {"minimum": -1.25, "maximum": 1.05},
        {"minimum": 0.5, "maximum": 1.5},
    ],
)
def test_bounds_let_through_just_the_numbers_within_them(bounds):
    schema = {"type": "number", **bounds}
    accepts, is_valid = mask_of(schema), jsonschema.Draft202012Validator(schema).is_valid
    numbers = [n / 200 for n in range(-320, 320)]
    assert [x for x in numbers if accepts(f"{x:g}") != is_valid(x)] == []


def test_a_string_may_escape_any_character_but_half_of_a_pair():
    texts = [r'"caf\u00e9"', '"café"', r'"\ud83e\udd89"', r'"\ud83e"']
    assert list(map(mask_of({"type": "string"}), texts)) == [True, True, True, False]


def test_a_class_has_only_its_fields_unless_it_allows_extras():
    @dataclasses.dataclass
    class Town:
        name: str

    class Notes(BaseModel, extra="allow"):
        seen: bool = False

    class Person(BaseModel):
        town: Town
        notes: Notes

    accepts = mask_of(Options.parse({"json_schema": Person}).json_schema)
    person = {"town": {"name": "Lyon"}, "notes": {"job": "baker"}}
    assert accepts(json.dumps(person))
    assert not accepts(json.dumps(person | {"job": "baker"}))
    assert not accepts(json.dumps(person | {"town": {"name": "Lyon", "size": 1}}))


A, B = ({"properties": {key: {}}} for key in "ab")


@pytest.mark.parametrize(
    ("parameters", "takes_b"),
    [
        (A, False),
        ({"properties": {}}, False),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": A}}, False),
        ({}, True),
        (A | {"additionalProperties": True}, True),
        (A | {"patternProperties": {"^c": {}}}, True),
        (A | {"required": ["b"]}, True),
        (A | {"anyOf": [B]}, True),
        ({"allOf": [A, B]}, True),
    ],
)
def test_a_tool_gets_only_the_keys_that_it_lists_unless_it_asks_for_more(parameters, takes_b):
    assert mask_of(arguments_schema(parameters))('{"b": 1}') == takes_b


def test_an_argument_that_lists_no_keys_may_have_any():
    accepts = mask_of(arguments_schema({"properties": {"a": A, "free": {"properties": {}}}}))
    assert accepts('{"free": {"b": 1}}')
    assert not accepts('{"a": {"b": 1}}')


@pytest.mark.parametrize("junk", [5, "a", [[]], {"$ref": 5}, {"enum": [[]], "type": [{}]}, None])
def test_malformed_keywords_are_left_for_the_library(junk):
    names = "oneOf", "properties", "required", "propertyNames", "format", "type", "minimum", "enum"
    schema = dict.fromkeys(names, junk)
    assert maskable(schema | {"oneOf": [schema, schema]}).schema["type"] == junk
    assert arguments_schema(schema | {"oneOf": None})["type"] == junk
