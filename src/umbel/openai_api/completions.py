"""What a request to /v1/completions or /v1/chat/completions asks for."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from umbel.openai_api.fields import (
    FIELDS,
    FieldError,
    Json,
    RequestBody,
    options_of,
    with_top_p,
    without_nulls,
)
from umbel.openai_api.messages import are_objects, conversation_of
from umbel.results import Completion


class CompletionRequest(NamedTuple):
    prompts: list[Any]
    options: Json  # for the library, without defaults
    chat: bool = False
    n: int = 1  # choices for each prompt
    best_of: bool = False  # more are generated than the n that are kept
    echo: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False  # as a field of its own, which OpenAI does not have
    stream: bool = False
    stream_usage: bool = False
    return_token_ids: bool = False

    def kept(self, completions: list[Completion]) -> list[Completion]:
        """Of one prompt's completions. `best_of` ranks them by log-probability per token."""
        if not self.best_of:
            return completions
        return sorted(completions, key=lambda c: -c.score / max(token_count(c), 1))[: self.n]


def token_count(completion: Completion) -> int:
    return len(completion.tokens) + (completion.end_token is not None)


class _StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class _GenerationBody(RequestBody):
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    top_logprobs: int | None = Field(None, ge=0)
    prompt_logprobs: bool = False
    return_token_ids: bool = False


class _CompletionBody(_GenerationBody):
    prompt: Any = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int | None = None


class _ChatBody(_GenerationBody):
    messages: list[Any]
    logprobs: bool | None = None
    max_completion_tokens: int | None = Field(None, ge=0)


def read_request(fields: Json, *, chat: bool, lenient: bool = False) -> CompletionRequest:
    """`lenient` also takes what only a batch job does. docs/batch.md lists that."""
    given = without_nulls(fields)
    checked = {k: v for k, v in given.items() if not (lenient and _is_excused(k, v))}
    body = (_ChatBody if chat else _CompletionBody).parse(checked, FIELDS)
    if isinstance(body, _ChatBody):
        prompts = [conversation_of(body.messages, lenient=lenient)]
    elif "prompt" in fields:
        prompts = prompts_of(given.get("prompt", ""), lenient=lenient)
    else:
        raise FieldError("prompt", "prompt is required.")

    options = with_top_p(options_of(given))
    if limits := [given[name] for name in ("max_tokens", "max_completion_tokens") if name in given]:
        options["max_tokens"] = min(limits)
    asked = given.get("logprobs")  # a count of alternatives, or for a chat a switch
    if type(asked) is int and options.setdefault("top_logprobs", asked) != asked:
        raise FieldError("top_logprobs", "logprobs and top_logprobs differ. Give one.")
    if asked is False and body.top_logprobs and not lenient:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true.")
    logprobs = bool(asked or body.top_logprobs) if chat else "top_logprobs" in options
    echo = bool(given.get("echo"))
    if echo and logprobs:
        options["prompt_logprobs"] = True
    if best_of := given.get("best_of", body.n) != body.n:
        options["n"] = given["best_of"]
        _check_best_of(body, options)
    stream = body.stream, bool(body.stream_options.include_usage)
    reports = echo, logprobs, body.prompt_logprobs
    return CompletionRequest(
        prompts, options, chat, body.n, best_of, *reports, *stream, body.return_token_ids
    )


def _is_excused(name: str, value: object) -> bool:
    """Whether a batch line may have this field, whichever endpoint it is for."""
    if name in ("logprobs", "max_completion_tokens"):
        return isinstance(value, int) and value >= 0
    return name == "model" or (name in ("stream", "echo") and not value)


def _check_best_of(body: _GenerationBody, options: Json) -> None:
    if options["n"] < body.n:
        raise FieldError("best_of", f"best_of should be at least n, which is {body.n}.")
    if body.stream:
        raise FieldError("best_of", "best_of chooses at the end, so it cannot be streamed.")
    if "width" in options:
        raise FieldError("best_of", "best_of and width each search for the best. Give one.")


def prompts_of(prompt: object, *, lenient: bool = False) -> list[Any]:
    """Each is text or token ids. With `lenient`, `prompt` may also be one list of messages."""
    if _is_prompt(prompt) or (lenient and are_objects(prompt)):
        return [prompt]
    if not isinstance(prompt, list) or not prompt or not all(map(_is_prompt, prompt)):
        raise FieldError("prompt", "prompt should be text, token ids, or a list of either.")
    return prompt


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})
