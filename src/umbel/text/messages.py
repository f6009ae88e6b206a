"""A caller's messages, checked and brought to the one form that the hub's templates expect."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from umbel.errors import OptionError

Message: TypeAlias = Mapping[str, Any]

# By a word in a part's type or in a field's name, as in image_url, input_audio and Ollama's images.
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}
_MEDIA_NAME = re.compile(rf"(?:input_)?({'|'.join(_MEDIA)})s?(?:_(?:url|pil|embeds|file|path)s?)?")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # as transformers ranks them
# Clients send these as null or [], and a template may only ask whether they are there.
_OPTIONAL = ("tool_calls", "tool_call_id", "name", *_REASONING)


def checked_message(message: Message, number: int) -> dict[str, Any]:
    """Its content is one string, and each call's arguments are a dict."""
    checked = {k: v for k, v in message.items() if k not in _OPTIONAL or v not in (None, [])}
    if checked.get("function_call"):
        raise OptionError(f"Message {number} has a function_call. Give it in tool_calls.")
    if name := next((name for name in _REASONING if name in checked), None):
        if not isinstance(reasoning := checked[name], str):
            raise OptionError(f'Message {number} needs text for its "{name}".')
        checked = {"thinking": reasoning, **checked, "reasoning_content": reasoning}
    if "tool_call_id" in checked:
        checked["tool_call_id"] = str(checked["tool_call_id"])
    if "tool_calls" in checked:
        calls = checked["tool_calls"]
        listed = calls if isinstance(calls, list | tuple) else [None]
        checked["tool_calls"] = [_checked_call(call, number) for call in listed]
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("role") == "assistant":
        content = "" if name or "tool_calls" in checked else None
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise OptionError(
            f'Message {number} needs text for its "role" and "content", as in '
            '{"role": "user", "content": "Hi"}.'
        )
    return {**checked, "content": content}


def without_reasoning(message: Message) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in _REASONING}


def check_no_media(messages: Sequence[Message]) -> None:
    """A template would drop an image in silence, or write a placeholder that nothing fills."""
    for number, message in enumerate(messages):
        content = message.get("content")
        listed = content if isinstance(content, list | tuple) else [content]
        parts = [part for part in listed if isinstance(part, Mapping)]
        fields = (k for each in (message, *parts) for k, v in each.items() if not _is_empty(v))
        for name in (*(part.get("type") for part in parts), *fields):
            if isinstance(name, str) and (match := _MEDIA_NAME.fullmatch(name)):
                raise OptionError(
                    f"Message {number} has {_MEDIA[match[1]]} ({name}), but Umbel reads only "
                    "text. Leave it out."
                )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _checked_call(call: Any, number: int) -> dict[str, Any]:
    """From OpenAI's form, or from a flat one with the name and arguments beside the id."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise OptionError(
            f"Message {number} needs a list for its tool_calls, as in "
            '[{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}].'
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise OptionError(
            f"Message {number} calls {reprlib.repr(name)} with the arguments "
            f"{reprlib.repr(arguments)}. They should be a JSON object."
        )
    named = {} if call.get("id") is None else {"id": str(call["id"])}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}
