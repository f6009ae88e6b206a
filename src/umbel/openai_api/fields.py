"""A request's fields: checking their names and types, and refusing one by name."""

import math
import re
import reprlib
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ValidationError

from umbel.compatibility import TAKES
from umbel.errors import OptionError
from umbel.hints import did_you_mean
from umbel.options import CONSTRAINTS
from umbel.schemas import check_keywords
from umbel.tools import as_tools

Json: TypeAlias = dict[str, Any]
OPTIONS = frozenset(TAKES["beam_search"] - {"processors"})
# These cannot change the text.
IDLE = frozenset(
    {"user", "metadata", "store", "safety_identifier", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# These ask for what Umbel lacks, unless they have one of the values listed.
_UNSUPPORTED: dict[str, list[object]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "moderation": [],
    "verbosity": ["medium"],
    "web_search_options": [],
    "suffix": [""],
}
_MOST_LISTED = 8  # adapters, in a message
_REASONS = {"missing": "is required", "extra_forbidden": "is not a field here. Leave it out"}
FIELDS = OPTIONS | IDLE | {"response_format", *_UNSUPPORTED}


class FieldError(OptionError):
    """`param` and `code` are those of OpenAI's error object."""

    def __init__(self, param: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class RequestBody(BaseModel, strict=True):
    """The fields that an endpoint reads itself."""

    model: str = ""  # see `with_adapter`

    @classmethod
    def parse(cls, fields: Mapping[str, Any], others: Collection[str] = ()) -> Self:
        """Null means unset. A field that is neither one of these nor of `others` is refused."""
        given, known = without_nulls(fields), [*cls.model_fields, *others]
        for name in sorted(given.keys() - known):
            name = name[:80]
            hint = did_you_mean(name, known) or "Leave it out."
            raise FieldError(name, f"{name} is not a field here. {hint}", "unknown_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            reason = re.sub(r"^Input | or instance of \w+", "", problem["msg"])
            reason = _REASONS.get(problem["type"], reason)
            raise FieldError(name, f"{name} {reason}.") from None


def refuse_unsupported(given: Json, unsupported: Mapping[str, list[object]]) -> None:
    """Unless a field has one of the values that are listed for it."""
    for name, harmless in unsupported.items():
        if given.get(name) not in (None, *harmless):
            message = f"{name} is not supported. Leave it out."
            raise FieldError(name, message, "unsupported_parameter")


def options_of(given: Json) -> Json:
    """Only those that the request sets. The library checks their values. Tools come in one form."""
    refuse_unsupported(given, _UNSUPPORTED)
    options = {name: value for name, value in without_nulls(given).items() if name in OPTIONS}
    if isinstance(options.get("tools"), list):
        options["tools"] = as_tools(options["tools"])
    if (schema := _schema(given.get("response_format"))) is not None:
        for name in filter(options.__contains__, CONSTRAINTS):
            raise FieldError(name, f"response_format and {name} each constrain the text. Give one.")
        options["json_schema"] = schema
    return options


def with_adapter(fields: Json, bases: Collection[str], adapters: Collection[str]) -> Json:
    """`model` chooses an adapter. With none loaded any name is served, since none can mislead."""
    model = fields.get("model")
    if not (adapters and model and isinstance(model, str)):
        return fields
    if model in adapters:
        if fields.get("adapter") not in (None, model):
            raise FieldError("adapter", "model and adapter name different adapters. Give one.")
        return fields | {"adapter": model}
    if model not in bases:
        known = ", ".join(map(repr, [next(iter(bases)), *islice(adapters, _MOST_LISTED)]))
        known += " and others" * (len(adapters) > _MOST_LISTED)
        message = f"The model {reprlib.repr(model)} does not exist. There are {known}."
        raise FieldError("model", message, "model_not_found")
    return fields


def with_top_p(options: Json) -> Json:
    """To OpenAI a top_p of 0 keeps only the likeliest token. To the library it is off."""
    match options.get("top_p"), options.get("temperature", 1):
        case 0, int(temperature) | float(temperature) if 0 < temperature < math.inf:
            return options | {"temperature": 0}
    return options


def as_overflow(message: str) -> str | None:
    """If it says that a prompt is too long, with the words that clients know that by."""
    match = re.search(
        r"tokens(?:, but the context| does not fit in .*, which) holds (\d+)", message
    )
    return match and f"This model's maximum context length is {match[1]} tokens. {message}"


def with_temperature(options: Json, model_defaults: Json) -> Json:
    """OpenAI's default is to sample. Beams are Umbel's own, and are greedy."""
    if options.get("model_defaults") and "temperature" in model_defaults:
        return options
    return {"temperature": 0 if "width" in options else 1} | options


def _schema(response_format: Any) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:  # as llama.cpp's clients send it
            return schema
        case {"type": "json_object"} if response_format.get("schema") is None:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            if rest.get("strict"):
                check_keywords("response_format", schema, strict=True)
            return schema
    raise FieldError(
        "response_format",
        'response_format should be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.',
    )
