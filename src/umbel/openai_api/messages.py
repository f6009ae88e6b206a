"""The messages of a chat request, checked and in the form that chat templates read."""

import reprlib
from typing import Any

from umbel.openai_api.fields import FieldError, Json, without_nulls

# Chat templates know the developer as the system.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# For each type of a part, the field that has its text.
_PARTS = {"text": "text", "refusal": "refusal"} | dict.fromkeys(
    ("input_text", "output_text", "reasoning_text", "summary_text"), "text"
)


def conversation_of(messages: list[Any], *, lenient: bool = False) -> list[Json]:
    """With `lenient`, a message that has content may have any role, and calls of any form."""
    if not messages:
        raise FieldError("messages", "messages is empty. Give at least one.")
    return [message_of(message, f"messages.{i}", lenient) for i, message in enumerate(messages)]


def message_of(given: object, place: str, lenient: bool = False) -> Json:
    """Fields that the protocol does not define are the chat template's to use."""
    if not isinstance(given, dict):
        raise FieldError(place, f"{place} should be an object with a role and content.")
    message = without_nulls(given)
    role, unchecked = message.get("role"), lenient and "content" in message
    if not isinstance(role, str) or not (role in _ROLES or unchecked):
        raise FieldError(
            f"{place}.role",
            f"{place}.role is {reprlib.repr(role)}, but only {', '.join(_ROLES)} are supported.",
        )
    for name in "tool_calls", "function_call", "audio":
        if not message.get(name):
            message.pop(name, None)
    if not unchecked:
        _check_tool_fields(message, place)
    if role == "assistant" and isinstance(message.get("reasoning"), str):  # vLLM's name for it
        message.setdefault("reasoning_content", message["reasoning"])
    content = message.get("content", message.get("refusal", "") if role == "assistant" else None)
    text = text_of(content, f"{place}.content")
    return message | {"role": _ROLES.get(role, role), "content": text}


def text_of(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not are_objects(content):
        raise FieldError(place, f"{place} should be text, or a list of text parts.")
    for part in content:
        if not isinstance(kind := part.get("type"), str) or kind not in _PARTS:
            message = f"{place} has a part of type {reprlib.repr(kind)}. Only text is supported."
            raise FieldError(place, message, "unsupported_value")
        if not isinstance(part.get(_PARTS[kind]), str):
            raise FieldError(place, f"{place} has a part without its {_PARTS[kind]}.")
    return "".join(part[_PARTS[part["type"]]] for part in content)


def are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _check_tool_fields(message: Json, place: str) -> None:
    def refuse(name: str, problem: str) -> FieldError:
        return FieldError(f"{place}.{name}", f"{place}.{name} {problem}.")

    for name in filter(message.__contains__, ("function_call", "audio")):
        raise refuse(name, "is not supported. Leave it out")
    if message["role"] == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise refuse("tool_call_id", "should be the id of the call that this answers")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise refuse("reasoning_content", "should be text")
    calls = message.get("tool_calls", [])
    if calls and message["role"] != "assistant":
        raise refuse("tool_calls", "is for a message of the assistant")
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        form = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
        raise refuse("tool_calls", f"should be a list of {form}")


def _is_call(call: object) -> bool:
    match call:
        case {"function": {"name": str(), "arguments": str() | dict()}}:
            return True
    return False
