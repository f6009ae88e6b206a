"""A response and its output items, and the events that tell a stream how they grow."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from umbel import Event, Generation, ToolCall
from umbel.openai_api.completions import token_count
from umbel.openai_api.fields import Json
from umbel.openai_api.responses import ResponseRequest
from umbel.server.choices import Position, chat_logprobs, generated
from umbel.text.tokenizer import Tokenizer

_TextKind = Literal["reasoning_text", "output_text"]


@dataclass
class _TextItem:
    """A message or reasoning that is still growing. Each has one part."""

    kind: _TextKind
    place: Json  # the fields by which an event points to that part
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def scored(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs} if self.kind == "output_text" else {}

    def part(self) -> Json:
        part: Json = {"type": self.kind, "text": "".join(self.pieces)}
        if self.kind == "output_text":
            part |= {"annotations": [], "logprobs": list(self.logprobs)}
        return part

    def item(self, status: str, *parts: Json) -> Json:
        item = {"id": self.place["item_id"], "status": status, "content": list(parts)}
        if self.kind == "output_text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}


class ResponseWriter:
    """Each method yields events. The last event has the whole response."""

    def __init__(self, request: ResponseRequest, model: str, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._logprobs = tokenizer, request.chat.logprobs
        self._head = request.settings | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "background": False,
            "truncation": "disabled",
            **dict.fromkeys(["previous_response_id", "error", "incomplete_details", "usage"]),
        }
        self._output: list[Json] = []  # the items that are done
        self._growing: _TextItem | None = None
        self._held: list[Position] = []  # tokens whose text has not come yet
        self._numbers = count()

    def opening(self) -> Iterator[Json]:
        for stage in "created", "in_progress":
            yield self._event(f"response.{stage}", response=self._response("in_progress"))

    def step(self, event: Event) -> Iterator[Json]:
        if self._logprobs:
            self._held += generated(event)[: len(event.tokens)]
        if event.reasoning:
            yield from self._delta("reasoning_text", event.reasoning)
        if event.content:
            yield from self._delta("output_text", event.content)
        for call in event.tool_calls:
            yield from self._call(call)
        if event.reasoning or event.content or event.tool_calls:
            self._held = []

    def closing(self, generation: Generation) -> Iterator[Json]:
        cut = generation.completions[0].finish_reason == "length"
        status = "incomplete" if cut else "completed"
        if not cut and not self._growing and not self._output:  # clients expect an item
            yield from self._open("output_text")
        yield from self._close(status)
        ending: Json = {"completed_at": int(time.time())}
        if cut:
            ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response(status) | ending | {"usage": _usage(generation)}
        yield self._event(f"response.{status}", response=response | {"seed": generation.seed})

    def failure(self, body: Json) -> Iterator[Json]:
        """The client raises only for an event that has `error`, as a chat's does."""
        error = body["error"]
        yield self._event("error", **{k: error[k] for k in ("code", "message", "param")}, **body)
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": error["message"]}}
        yield self._event("response.failed", response=response)

    def _delta(self, kind: _TextKind, text: str) -> Iterator[Json]:
        if not self._growing or self._growing.kind != kind:
            yield from self._open(kind)
        growing = self._growing
        assert growing is not None
        held = self._held if kind == "output_text" else []
        logprobs = chat_logprobs(held, self._tokenizer)["content"]
        growing.pieces.append(text)
        growing.logprobs += logprobs
        fields = growing.place | growing.scored(logprobs)
        yield self._event(f"response.{kind}.delta", delta=text, **fields)

    def _open(self, kind: _TextKind) -> Iterator[Json]:
        yield from self._close("completed")
        place = self._place("msg" if kind == "output_text" else "rs") | {"content_index": 0}
        growing = self._growing = _TextItem(kind, place)
        yield self._added(growing.item("in_progress"))
        yield self._event("response.content_part.added", part=growing.part(), **place)

    def _close(self, status: str) -> Iterator[Json]:
        growing, self._growing = self._growing, None
        if growing:
            part, fields = growing.part(), growing.place | growing.scored(growing.logprobs)
            yield self._event(f"response.{growing.kind}.done", text=part["text"], **fields)
            yield self._event("response.content_part.done", part=part, **growing.place)
            yield self._done(growing.item(status, part))

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close("completed")
        place, arguments = self._place("fc"), call.to_openai()["function"]["arguments"]
        item = {"id": place["item_id"], "type": "function_call"}
        item |= {"call_id": call.id, "name": call.name}
        yield self._added(item | {"status": "in_progress", "arguments": ""})
        yield self._event("response.function_call_arguments.delta", delta=arguments, **place)
        done = {"name": call.name, "arguments": arguments}
        yield self._event("response.function_call_arguments.done", **done, **place)
        yield self._done(item | {"status": "completed", "arguments": arguments})

    def _place(self, prefix: str) -> Json:
        return {"item_id": _new_id(prefix), "output_index": len(self._output)}

    def _added(self, item: Json) -> Json:
        return self._event("response.output_item.added", item=item, output_index=len(self._output))

    def _done(self, item: Json) -> Json:
        index = len(self._output)
        self._output.append(item)
        return self._event("response.output_item.done", item=item, output_index=index)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": list(self._output)}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _usage(generation: Generation) -> Json:
    (completion,) = generation.completions
    read, written = len(generation.prompt_tokens), token_count(completion)
    return {
        "input_tokens": read,
        # OpenAI counts writes to its cache only where it charges for them.
        "input_tokens_details": {
            "cached_tokens": generation.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": read + written,
    }
