"""What a request to one of the two completion endpoints asks for."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from umbel.openai_fields import IDLE, UNSUPPORTED
from umbel.server.bodies import Fields, Json, check_limit
from umbel.server.errors import bad_field
from umbel.server.options import OPTIONS, options_of
from umbel.server.prompts import conversation_of, prompts_of
from umbel.server.settings import MAX_ECHOED

_OTHERS = OPTIONS | IDLE | UNSUPPORTED.keys()
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Order:
    prompts: list[Any]
    options: Json  # for the library
    n: int  # choices for each prompt; with best_of, fewer than are generated
    stream: bool
    stream_usage: bool
    logprobs: bool
    prompt_logprobs: bool  # as a field of its own, which OpenAI does not have
    echo: bool = False


class _StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class _Shared(Fields):
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    top_logprobs: int | None = Field(None, ge=0)
    prompt_logprobs: bool = False
    response_format: Any = None

    def order(self, prompts: list[Any], options: Json, logprobs: bool, echo: bool = False) -> Order:
        usage = bool(self.stream_options.include_usage)
        return Order(
            prompts, options, self.n, self.stream, usage, logprobs, self.prompt_logprobs, echo
        )


class _Completion(_Shared):
    prompt: Any = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int | None = None


class _Chat(_Shared):
    messages: list[Any]
    logprobs: bool | None = None
    max_completion_tokens: int | None = Field(None, ge=0)


def completion_order(fields: Json) -> Order:
    given = _Completion.parse(fields, _OTHERS)
    if "prompt" not in fields:
        raise bad_field("prompt", "prompt is required.")
    prompts = prompts_of(given.prompt)
    options = {"max_tokens": _COMPLETION_TOKENS} | options_of(fields, len(prompts))
    if given.logprobs is not None:
        if given.top_logprobs not in (None, given.logprobs):
            raise bad_field("top_logprobs", "logprobs and top_logprobs differ. Give one.")
        options["top_logprobs"] = given.logprobs
    logprobs = "top_logprobs" in options
    if given.echo and logprobs:
        options["prompt_logprobs"] = True
    if given.echo or given.prompt_logprobs:  # the answer grows with n, at no cost to the engine
        size = sum(map(len, prompts)) * given.n * (1 + options.get("top_logprobs", 0))
        name = "echo" if given.echo else "prompt_logprobs"
        check_limit(name, size, MAX_ECHOED, "entries (prompt lengths, times n, times logprobs + 1)")
    if given.best_of not in (None, given.n):
        _check_best_of(given, options)
        options["n"] = given.best_of
    return given.order(prompts, options, logprobs, given.echo)


def _check_best_of(given: _Completion, options: Json) -> None:
    if (given.best_of or 0) < given.n:
        raise bad_field("best_of", f"best_of should be at least n, which is {given.n}.")
    if given.stream:
        raise bad_field("best_of", "best_of chooses at the end, so it cannot be streamed.")
    if "width" in options:
        raise bad_field("best_of", "best_of and width each search for the best. Give one.")


def chat_order(fields: Json) -> Order:
    given = _Chat.parse(fields, _OTHERS)
    options = options_of(fields, 1)
    bounds = (n for n in (given.max_tokens, given.max_completion_tokens) if n is not None)
    options["max_tokens"] = min(bounds, default=None)  # None runs to the context's edge
    if given.top_logprobs and given.logprobs is False:
        raise bad_field("top_logprobs", "top_logprobs needs logprobs to be true.")
    logprobs = bool(given.logprobs or given.top_logprobs)
    return given.order([conversation_of(given.messages)], options, logprobs)
