"""The items of a /v1/responses request, as the messages of a chat."""

import reprlib
from itertools import groupby

from umbel.openai_api.fields import FieldError, Json
from umbel.openai_api.messages import are_objects, message_of, text_of


def conversation_of_input(items: object, instructions: str | None) -> list[Json]:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items or not are_objects(items):
        raise FieldError("input", "input should be text, or a list of at least one item.")
    called: set[str] = set()
    pieces = [{"role": "system", "content": instructions}] if instructions else []
    pieces += [_piece(item, f"input.{i}", called) for i, item in enumerate(items)]
    # One turn of the assistant is several items, and many templates take one system message.
    messages: list[Json] = []
    for role, group in groupby(pieces, lambda piece: piece["role"]):
        run = list(group)
        messages += [_joined(role, run)] if role in ("assistant", "system") else run
    return messages


def _piece(item: Json, place: str, called: set[str]) -> Json:
    """A message with only what this item has. A call's id is added to `called`."""

    def text(name: str) -> str:
        if not isinstance(value := item.get(name), str):
            raise FieldError(f"{place}.{name}", f"{place}.{name} should be text.")
        return value

    match item.get("type") or "message":
        case "message" if item.get("role") != "tool":
            return message_of({name: item.get(name) for name in ("role", "content")}, place)
        case "reasoning":
            name = "content" if item.get("content") else "summary"
            reasoning = text_of(item.get(name) or "", f"{place}.{name}")
            return {"role": "assistant", "reasoning_content": reasoning}
        case "function_call":
            called.add(text("call_id"))
            function = {"name": text("name"), "arguments": text("arguments")}
            call = {"id": text("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" if text("call_id") in called:
            output = text_of(item.get("output"), f"{place}.output")
            return {"role": "tool", "tool_call_id": text("call_id"), "content": output}
        case "function_call_output":
            name, problem = "call_id", "is not that of a function_call before it. Send the call too"
        case "message":
            name, problem = "role", "is 'tool'. Send a result as a function_call_output"
        case "item_reference":
            name, problem = "type", "is item_reference, but Umbel stores nothing. Send the item"
        case other:
            kinds = "message, reasoning, function_call and function_call_output"
            name, problem = "type", f"is {reprlib.repr(other)}, but only {kinds} are supported"
    raise FieldError(f"{place}.{name}", f"{place}.{name} {problem}.")


def _joined(role: str, pieces: list[Json]) -> Json:
    def text(name: str) -> str:
        return "\n\n".join(piece[name] for piece in pieces if piece.get(name))

    calls = [call for piece in pieces for call in piece.get("tool_calls", ())]
    parts = {"reasoning_content": text("reasoning_content"), "tool_calls": calls}
    return {"role": role, "content": text("content")} | {k: v for k, v in parts.items() if v}
