"""What a request to /v1/responses asks for. It is a chat request in other words."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from umbel.openai_api.completions import CompletionRequest, read_request
from umbel.openai_api.fields import (
    IDLE,
    OPTIONS,
    FieldError,
    Json,
    RequestBody,
    refuse_unsupported,
    without_nulls,
)
from umbel.openai_api.messages import are_objects
from umbel.openai_api.response_input import conversation_of_input
from umbel.tools import read_choice

_OPTIONS = OPTIONS - {"n", "prompt_logprobs"}  # a response has no place for their results
# These are about storage, or about tools that OpenAI runs.
_IDLE = IDLE - {"prediction"} | {"max_tool_calls", "storage_routing", "stream_options"}
_STATEFUL = "previous_response_id", "conversation", "prompt"
_UNSUPPORTED: dict[str, list[object]] = {
    "access_programs": [],
    "background": [False],
    "background_options": [],
    "context_management": [[]],
    "image": [],
    "moderation": [],
    "truncation": ["disabled"],
    "text.verbosity": ["medium"],
    "reasoning.context": ["auto"],
    "reasoning.mode": ["standard"],
    "reasoning.experimental": [],
}
_FIELDS = {*_OPTIONS, *_IDLE, *_STATEFUL, *(name for name in _UNSUPPORTED if "." not in name)}
# OpenAI's built-in tools, which only its own models know. Some have a version after the name.
_HOSTED = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation|computer|mcp|clock"
    r"|local_shell|shell|apply_patch|programmatic_tool_calling|video_read)(_\w+)?"
)
# A chat request's names for fields, and theirs here.
_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
}


class ResponseRequest(NamedTuple):
    chat: CompletionRequest
    chat_fields: Json  # the body of that chat request
    settings: Json  # what a response repeats of its request


class _TextConfig(BaseModel, strict=True, extra="forbid"):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(BaseModel, strict=True, extra="forbid"):
    effort: str | None = None
    # The reasoning itself is returned, so there is nothing to summarise.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: str | None = None
    experimental: Any = None


class _ResponseBody(RequestBody):
    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: Any = "auto"
    text: _TextConfig = _TextConfig()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012
    stream: bool = False


def read_response_request(fields: Json) -> ResponseRequest:
    given = without_nulls(fields)
    for name in filter(given.__contains__, _STATEFUL):
        message = f"{name} is not supported: Umbel stores nothing. Send it all in input."
        raise FieldError(name, message, "unsupported_parameter")
    body = _ResponseBody.parse(given, _FIELDS)
    inner = {f"{name}.{k}": v for name in ("text", "reasoning") for k, v in getattr(body, name)}
    refuse_unsupported(given | inner, _UNSUPPORTED)
    effort = given.get("reasoning_effort", body.reasoning.effort)
    if body.reasoning.effort not in (None, effort):
        raise FieldError("reasoning", "reasoning.effort and reasoning_effort differ. Give one.")
    functions, choice = _functions(body.tools, "tools"), _tool_choice(body.tool_choice)

    chat_fields = {name: given[name] for name in given.keys() & _OPTIONS} | {
        "messages": conversation_of_input(body.input, body.instructions),
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": effort,
        "response_format": _response_format(body.text.format),
        "tools": functions if "tools" in given else None,
        "tool_choice": choice if "tool_choice" in given else None,
        "logprobs": "message.output_text.logprobs" in body.include or None,
        "stream": body.stream,
    }
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": given.get("parallel_tool_calls", True),
        "reasoning": {"effort": effort, "summary": None},
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": choice,
        "tools": functions,
        "top_logprobs": given.get("top_logprobs", 0),
    }
    with named_as_in_responses():
        return ResponseRequest(read_request(chat_fields, chat=True), chat_fields, settings)


@contextmanager
def named_as_in_responses() -> Iterator[None]:
    """The refusal of a chat request names the fields that the client sent."""
    try:
        yield
    except FieldError as error:
        message = re.sub(rf"^({'|'.join(_NAMES)})\b", lambda m: _NAMES[m[0]], error.args[0])
        raise FieldError(_NAMES.get(error.param, error.param), message, error.code) from None


def _functions(tools: list[Json], place: str) -> list[Json]:
    """A function's other fields are about hosted tools, and go with them."""
    return [
        {name: tool.get(name) for name in ("type", "name", "description", "parameters", "strict")}
        for index, tool in enumerate(tools)
        if _is_function(tool, f"{place}.{index}")
    ]


def _is_function(tool: Json, place: str) -> bool:
    """Some clients always list hosted tools, so those are left out and not refused."""
    match tool:
        case {"type": "function", "name": str()}:
            return True
        case {"type": "function"}:
            raise FieldError(f"{place}.name", f"{place}.name is required, beside its type.")
        case {"type": str(kind)} if _HOSTED.fullmatch(kind):
            return False
    message = f"{place}.type is {reprlib.repr(tool.get('type'))}, but only function is supported."
    raise FieldError(f"{place}.type", message, "unsupported_value")


def _tool_choice(choice: Any) -> object:
    """In the form that a response repeats, which the library takes too."""
    if isinstance(choice, dict) and are_objects(choice.get("tools")):
        choice = choice | {"tools": _functions(choice["tools"], "tool_choice.tools")}
    mode, names = read_choice(choice)
    named = [{"type": "function", "name": name} for name in names or ()]
    if mode == "required" and len(named) == 1:
        return named[0]
    return {"type": "allowed_tools", "mode": mode, "tools": named} if named else mode


def _response_format(text_format: Json | None) -> Json | None:
    match text_format:
        case None | {"type": "text" | "json_object"}:
            return text_format
        case {"type": "json_schema", "name": str(), "schema": dict()}:
            return {"type": "json_schema", "json_schema": text_format}
    raise FieldError(
        "text.format",
        'text.format should be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "name": ..., "schema": {...}}.',
    )
