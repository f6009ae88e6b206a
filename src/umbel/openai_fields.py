"""The fields of an OpenAI request that the server and batch jobs read alike."""

from collections.abc import Mapping
from typing import Any

from umbel.errors import OptionError

# Chat templates know the developer as the system.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# Fields that cannot change the text.
IDLE = frozenset(
    {"user", "metadata", "store", "safety_identifier", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"}
)
# Those that would, each with the values that ask for nothing.
UNSUPPORTED: dict[str, list[object]] = {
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


def unsupported(fields: Mapping[str, Any]) -> str | None:
    """The first field that asks for what Umbel lacks."""
    for name, harmless in UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            return name
    return None


def schema_of(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise OptionError(
        'response_format should be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )
