"""A request's fields as the library's options."""

from umbel.compatibility import TAKES
from umbel.openai_api.fields import FieldError, Json, without_nulls
from umbel.options import CONSTRAINTS

OPTIONS = frozenset(TAKES["beam_search"] - {"processors"})
# These cannot change the text.
_IDLE = frozenset(
    {"user", "metadata", "store", "safety_identifier", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"}
)
# These ask for what Umbel lacks, unless they have one of the values listed.
_UNSUPPORTED: dict[str, list[object]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "moderation": [],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "web_search_options": [],
    "suffix": [""],
}
FIELDS = OPTIONS | _IDLE | {"response_format", *_UNSUPPORTED}


def options_of(given: Json) -> Json:
    """Only those that the request sets. The library checks their values."""
    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) not in (None, *harmless):
            message = f"{name} is not supported. Leave it out."
            raise FieldError(name, message, "unsupported_parameter")
    options = {name: value for name, value in without_nulls(given).items() if name in OPTIONS}
    if (schema := _schema(given.get("response_format"))) is not None:
        for name in filter(options.__contains__, CONSTRAINTS):
            raise FieldError(name, f"response_format and {name} each constrain the text. Give one.")
        options["json_schema"] = schema
    return options


def with_temperature(options: Json) -> Json:
    """OpenAI's default is to sample. Beams are Umbel's own, and are greedy."""
    return {"temperature": 0 if "width" in options else 1} | options


def _schema(response_format: object) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise FieldError(
        "response_format",
        'response_format should be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.',
    )
