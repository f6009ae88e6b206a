"""Tools and the choice among them, from the forms that callers give to OpenAI's chat form."""

import inspect
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from pydantic import BaseModel, TypeAdapter
from pydantic.errors import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from umbel.errors import OptionError, cause_of

# {"type": "function", "function": {"name", "parameters", and perhaps "description" and "strict"}}
Tool: TypeAlias = dict[str, Any]

MOST_TOOLS = 128
MOST_CHARACTERS = 256 << 10  # of all the tools, as JSON
MOST_LEVELS = 100  # of lists and objects in one tool; templates recurse through them
MODES = ("auto", "none", "required")

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool}
_FORM = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
# Where a docstring's summary ends, in Google's style or Sphinx's.
_SECTION = re.compile(r"^(?=(?:Arg(?:ument)?s|Parameters|Returns|Raises):|:[a-z]+[ :])", re.M)


def as_tools(given: list[Any]) -> list[Tool]:
    """Each is a dict, nested or flat, a function with annotations, or a pydantic model."""
    if len(given) > MOST_TOOLS:
        raise OptionError(f"tools has {len(given)} tools, and the limit is {MOST_TOOLS}.")
    functions = {}
    for index, tool in enumerate(given):
        function = _checked(_function_of(tool, f"tools[{index}]"), f"tools[{index}]")
        if function["name"] in functions:
            raise OptionError(f"tools has two named {function['name']}. Rename one.")
        functions[function["name"]] = function
    tools = [{"type": "function", "function": function} for function in functions.values()]
    try:
        size = len(json.dumps(tools, allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError) as error:
        raise OptionError(f"tools should be plain JSON data. {cause_of(error)}.") from None
    if size > MOST_CHARACTERS:
        raise OptionError(
            f"tools has {size} characters as JSON, and the limit is {MOST_CHARACTERS}. "
            "Give fewer, or shorten them."
        )
    return tools


def read_choice(choice: object) -> tuple[str, list[str] | None]:
    """One of the `MODES`, and the names that it is narrowed to, if it is."""
    match choice:
        case str(mode) if mode in MODES:
            return mode, None
        case str(name):
            return "required", [name]
        case {"type": "function"} if name := _name_in(choice):
            return "required", [name]
        case {"type": "allowed_tools", **rest}:
            match rest.get("allowed_tools", rest):
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed}:
                    if all(names := list(map(_name_in, listed))):
                        return mode, names
    raise OptionError(
        f'tool_choice={reprlib.repr(choice)}: should be "auto", "none", "required", a tool\'s '
        'name, or {"type": "function", "function": {"name": ...}}.'
    )


def _name_in(reference: object) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return ""


def _function_of(tool: object, where: str) -> dict[str, Any]:
    match tool:
        case {"type": kind} if kind != "function":
            raise OptionError(
                f'{where} has the type {reprlib.repr(kind)}, and only "function" is supported.'
            )
        case {"function": dict(function), **rest} if rest.keys() <= {"type"}:
            return function
        case dict():
            return {name: value for name, value in tool.items() if name != "type"}
    if not callable(tool):
        raise OptionError(
            f"{where} should be a function, a pydantic model or {_FORM}, not {reprlib.repr(tool)}."
        )
    try:
        return _described(tool)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise OptionError(
            f"{where} cannot be described by a JSON schema. {cause_of(error)}."
        ) from None


def _checked(function: dict[str, Any], where: str) -> dict[str, Any]:
    function = {name: value for name, value in function.items() if value is not None}
    for name, value in function.items():
        if name not in _FIELDS:
            raise OptionError(
                f"{where} has the field {reprlib.repr(name)}. A tool has {', '.join(_FIELDS)}."
            )
        if not isinstance(value, _FIELDS[name]):
            kind = {str: "text", dict: "a JSON schema", bool: "true or false"}[_FIELDS[name]]
            raise OptionError(f"{where} should have {kind} as {name}, not {reprlib.repr(value)}.")
    if not _NAME.fullmatch(name := function.get("name", "")):
        raise OptionError(
            f"{where} has the name {reprlib.repr(name)}. A name is 1 to 128 letters, digits, "
            "underscores, dots and dashes."
        )
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if parameters.get("type", "object") != "object":
        raise OptionError(
            f'{where} ({name}) should have parameters of the type "object", not '
            f"{reprlib.repr(parameters['type'])}."
        )
    if _levels(parameters) > MOST_LEVELS:
        raise OptionError(f"{where} ({name}) is nested over {MOST_LEVELS} levels deep.")
    return function | {"parameters": parameters}


class OnlyFields(GenerateJsonSchema):
    """A class drops the keys that it does not know, so its schema bars them, unless it allows
    extras. A model that may invent keys can do so until the length limit."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if "properties" in schema:  # a RootModel has none
        schema.setdefault("additionalProperties", False)
    return schema


def _levels(schema: dict[str, Any]) -> int:
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return depth


class _WithoutTitles(OnlyFields):
    """A field's title only repeats its name, and the prompt would pay for that."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _described(tool: Any) -> dict[str, Any]:
    summary, *sections = _SECTION.split(inspect.cleandoc(tool.__doc__ or ""))
    if isinstance(tool, type) and issubclass(tool, BaseModel):
        schema = tool.model_json_schema(schema_generator=_WithoutTitles)
    else:
        schema = TypeAdapter(tool).json_schema(schema_generator=_WithoutTitles)
    if "$ref" in schema:  # a model that contains itself
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    if schema.get("type") != "object":
        raise TypeError("each of its parameters should take a keyword")
    for name, text in _parameter_notes(sections):
        schema.get("properties", {}).get(name, {}).setdefault("description", text)
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {
        "name": getattr(tool, "__name__", ""),
        "description": summary.strip(),
        "parameters": {"type": "object"} | schema,
    }


def _parameter_notes(sections: list[str]) -> Iterator[tuple[str, str]]:
    """From `name: text` or `name (type): text` under a heading, or `:param name: text`."""
    opening = r"^(?:( +)(\w+)(?: \(.*?\))?|:param (?:\S+ )?(\w+)):"
    text = "".join(each for each in sections if not each.startswith(("Returns", "Raises")))
    for match in re.finditer(opening + r"(.*(?:\n(?(1)\1) +\S.*)*)", text, re.M):
        yield match[2] or match[3], " ".join(match[4].split())
