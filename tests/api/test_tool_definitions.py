"""Tools in each form that Python takes, and the bad ones."""

from collections.abc import Callable
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import umbel
from umbel.compatibility import check_options
from umbel.options import Options


def parsed(*tools):
    return [tool["function"] for tool in Options.parse({"tools": tools}).tools]


def google(city: str, days: Annotated[int, Field(ge=1)] = 1, unit: Literal["c", "f"] = "c"):
    """Get the forecast.

    Args:
        city: Its name,
            in English.
        days (int): How far ahead.

    Returns:
        unit: Not a parameter.
    """


def sphinx(city: str, days: Annotated[int, Field(ge=1)] = 1, unit: Literal["c", "f"] = "c"):
    """Get the forecast.

    :param city: Its name,
        in English.
    :param int days: How far ahead.
    :return: Text.
    """


class Folder(BaseModel):
    """Make a folder."""

    title: str = Field(description="Its name.")
    inner: list["Folder"] = []


class Lamp:
    def switch(self, on: bool):
        """Switch it."""


@pytest.mark.parametrize("function", [google, sphinx])
def test_a_function_is_described_by_its_annotations_and_docstring(function):
    properties = {
        "city": {"type": "string", "description": "Its name, in English."},
        "days": {"type": "integer", "minimum": 1, "default": 1, "description": "How far ahead."},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
    }
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    schema["additionalProperties"] = False
    expected = {"name": function.__name__, "description": "Get the forecast.", "parameters": schema}
    assert parsed(function) == [expected]


def test_a_model_that_contains_itself_and_a_method():
    folder, switch = parsed(Folder, Lamp().switch)
    assert (folder["name"], folder["description"]) == ("Folder", "Make a folder.")
    assert folder["parameters"]["properties"]["title"] == {
        "type": "string",
        "description": "Its name.",
    }
    assert folder["parameters"]["properties"]["inner"]["items"] == {"$ref": "#/$defs/Folder"}
    assert list(folder["parameters"]["$defs"]) == ["Folder"]
    assert switch["parameters"]["properties"] == {"on": {"type": "boolean"}}


def test_dicts_are_kept_as_they_are_written():
    function = {"description": "D", "name": "f", "parameters": {"type": "object"}, "strict": True}
    for given in {"type": "function", "function": function}, {"type": "function", **function}:
        assert list(parsed(given)[0].items()) == list(function.items())
    assert parsed({"name": "f", "description": None})[0].keys() == {"name", "parameters"}


def by_position(a: int, /): ...
def of_a_function(f: Callable[[], int]): ...
def of_nothing_known(a: "Missing"): ...  # noqa: F821


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": {"name": "f"}}, "tools=.*list"),
        ({"tools": ["f"]}, r"tools\[0\] should be a function"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] has the type 'web_search'"),
        ({"tools": [google, {"name": "a</s>"}]}, r"tools\[1\] has the name 'a</s>'"),
        ({"tools": [lambda x: x]}, "<lambda>"),
        ({"tools": [google, google]}, "two named google"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "'input_schema'.*parameters"),
        ({"tools": [{"name": "f", "parameters": "{}"}]}, "a JSON schema as parameters"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, r"\(f\).*\"object\""),
        ({"tools": [{"name": "f", "parameters": {"default": float("nan")}}]}, "plain JSON"),
        ({"tools": [{"name": "f", "parameters": nested(100)}]}, "tools.*nested"),
        ({"tools": [{"name": "f", "parameters": nested(5000)}]}, "tools.*nested"),
        ({"tools": [{"name": f"f{i}"} for i in range(129)]}, "129 tools.*128"),
        ({"tools": [{"name": "f", "description": "a" * 2**18}]}, "limit is 262144"),
        *(
            ({"tools": [f]}, "cannot be described")
            for f in (by_position, of_a_function, of_nothing_known)
        ),
        ({"tools": [google], "tool_choice": "any"}, "tool_choice names 'any'.*'google'"),
        ({"tools": [google], "tool_choice": {"type": "tool"}}, "tool_choice=.*should be"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [google], "ignore_eos": True}, "tools.*ignore_eos"),
        ({"reasoning_effort": "huge"}, "reasoning_effort='huge'.*'high'"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(umbel.OptionError, match=words):
        check_options("generate", Options.parse(options))


@pytest.mark.parametrize(
    ("choice", "names", "must"),
    [
        ("auto", ["google", "sphinx"], False),
        ("none", [], False),
        ("required", ["google", "sphinx"], True),
        ("sphinx", ["sphinx"], True),
        ({"type": "function", "name": "sphinx"}, ["sphinx"], True),
        ({"type": "function", "function": {"name": "sphinx"}}, ["sphinx"], True),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "google"}]},
            ["google"],
            False,
        ),
    ],
)
def test_choices(choice, names, must):
    options = Options.parse({"tools": [google, sphinx], "tool_choice": choice})
    assert [tool["function"]["name"] for tool in options.callable_tools] == names
    assert options.must_call == must
