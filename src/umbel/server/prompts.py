"""The protocol's `prompt` and `messages` as prompts for the library."""

import reprlib
from typing import Any

from umbel.openai_fields import ROLES
from umbel.server.bodies import Json, check_limit, without_nulls
from umbel.server.errors import bad_field
from umbel.server.settings import MAX_MESSAGES, MAX_PROMPTS, MAX_TEXT_LENGTH


def prompts_of(prompt: object) -> list[Any]:
    """Each is text or token ids."""
    prompts = [prompt] if _is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not prompts or not all(map(_is_prompt, prompts)):
        raise bad_field("prompt", "prompt should be text, token ids, or a list of either.")
    check_limit("prompt", len(prompts), MAX_PROMPTS, "prompts")
    return [checked_text(each) if isinstance(each, str) else each for each in prompts]


def checked_text(prompt: str) -> str:
    check_limit("prompt", len(prompt), MAX_TEXT_LENGTH, "characters")
    return prompt


def _is_prompt(value: object) -> bool:
    are_ids = isinstance(value, list) and set(map(type, value)) == {int}
    return are_ids or isinstance(value, str)


def conversation_of(messages: list[Any]) -> list[Json]:
    if not messages:
        raise bad_field("messages", "messages is empty. Give at least one.")
    check_limit("messages", len(messages), MAX_MESSAGES, "messages")
    conversation = [_message(message, f"messages.{i}") for i, message in enumerate(messages)]
    length = sum(len(message["content"]) for message in conversation)
    check_limit("messages", length, MAX_TEXT_LENGTH, "characters")
    return conversation


def _message(given: object, place: str) -> Json:
    """Fields that the protocol does not define are the chat template's to use."""
    if not isinstance(given, dict):
        raise bad_field(place, f"{place} should be an object with a role and content.")
    message = without_nulls(given)
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise bad_field(
            f"{place}.role",
            f"{place}.role is {reprlib.repr(role)}, but only {', '.join(ROLES)} are supported.",
        )
    for name in "tool_calls", "function_call", "audio":
        if message.pop(name, None):
            raise bad_field(f"{place}.{name}", f"{place}.{name} is not supported. Leave it out.")
    content = message.get("content", message.get("refusal", "") if role == "assistant" else None)
    return message | {"role": ROLES[role], "content": _text(content, f"{place}.content")}


def _text(content: object, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise bad_field(place, f"{place} should be text, or a list of text parts.")
    for part in content:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            message = f"{place} has a part of type {reprlib.repr(kind)}. Only text is supported."
            raise bad_field(place, message, "unsupported_value")
        if not isinstance(part.get(kind), str):
            raise bad_field(place, f"{place} has a part without its {kind}.")
    return "".join(part[part["type"]] for part in content)
