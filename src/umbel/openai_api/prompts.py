"""The protocol's `prompt` and `messages` as prompts for the library."""

import reprlib
from typing import Any

from umbel.openai_api.fields import FieldError, Json, without_nulls

# Chat templates know the developer as the system.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def prompts_of(prompt: object, *, lenient: bool = False) -> list[Any]:
    """Each is text or token ids. With `lenient`, `prompt` may also be one list of messages."""
    if _is_prompt(prompt) or (lenient and _are_objects(prompt)):
        return [prompt]
    if not isinstance(prompt, list) or not prompt or not all(map(_is_prompt, prompt)):
        raise FieldError("prompt", "prompt should be text, token ids, or a list of either.")
    return prompt


def conversation_of(messages: list[Any], *, lenient: bool = False) -> list[Json]:
    """With `lenient`, a message that has content may have any role, and tool calls."""
    if not messages:
        raise FieldError("messages", "messages is empty. Give at least one.")
    return [_message(message, f"messages.{i}", lenient) for i, message in enumerate(messages)]


def _message(given: object, place: str, lenient: bool) -> Json:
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
        elif not unchecked:
            raise FieldError(f"{place}.{name}", f"{place}.{name} is not supported. Leave it out.")
    content = message.get("content", message.get("refusal", "") if role == "assistant" else None)
    return message | {"role": _ROLES.get(role, role), "content": _text(content, f"{place}.content")}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not _are_objects(content):
        raise FieldError(place, f"{place} should be text, or a list of text parts.")
    for part in content:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            message = f"{place} has a part of type {reprlib.repr(kind)}. Only text is supported."
            raise FieldError(place, message, "unsupported_value")
        if not isinstance(part.get(kind), str):
            raise FieldError(place, f"{place} has a part without its {kind}.")
    return "".join(part[part["type"]] for part in content)


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
