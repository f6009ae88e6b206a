"""Tools, calls and results as the text of ordinary messages, for a template that writes none."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from umbel.text.messages import Message

PLAIN_MARKS = {f"<{s}{tag}>" for tag in ("tools", "tool_call", "tool_response") for s in ("", "/")}

_DESCRIPTION = """\
You can call these tools. Each has a JSON schema for its arguments.
<tools>
{}
</tools>

To call one, write its name and arguments as JSON between these tags:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>
Its result then comes to you in the next message. If you need no tool, just answer."""


def with_description(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], *, has_system: bool
) -> list[Message]:
    """In the system message, or in the user's first if the template has no such role."""
    text = _DESCRIPTION.format("\n".join(_json(tool["function"]) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        text, messages = f"{first['content']}\n\n{text}", rest
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    if messages and messages[0]["role"] == "user":
        text, messages = f"{text}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "user", "content": text}, *messages]


def with_calls_as_text(message: Message, list_mark: str | None) -> Message:
    """Each call between its own tags, or all of them as a list after `list_mark`."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    tagged = [f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls]
    texts = [message["content"], *([list_mark + _json(calls)] if list_mark else tagged)]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results join the user's turn, since many templates demand that the roles alternate."""
    turns: list[Message] = []
    for is_asking, group in groupby(messages, lambda each: each["role"] in ("user", "tool")):
        run = list(group)
        if is_asking and any(each["role"] == "tool" for each in run):
            run = [{"role": "user", "content": "\n".join(map(_as_said, run))}]
        turns += run
    return turns


def _as_said(message: Message) -> str:
    text: str = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
