"""How much one request may ask of the server."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from umbel import Event
from umbel.compatibility import TAKES
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import FieldError, Json
from umbel.options import CONSTRAINTS

_TEXT_LENGTH = 2**20  # characters of one prompt; tokenising takes some 200 bytes for each
_ANSWER_TOKENS = 2**22
_ANSWER_LOGPROBS = 2**21
_DRY_PLACES = 2**22
RESPONSE_LOGPROBS = 2**17  # its last four events repeat them all


def check_prompts(prompts: list[Any]) -> None:
    """Each is text, token ids or messages."""
    _check("prompt", len(prompts), 1024, "prompts")
    for prompt in prompts:
        if isinstance(prompt, str):
            _check("prompt", len(prompt), _TEXT_LENGTH, "characters")
        elif isinstance(prompt[0], dict):
            _check("messages", len(prompt), 4096, "messages")
            _check("messages", sum(map(_characters, prompt)), _TEXT_LENGTH, "characters")
            calls = sum(len(message.get("tool_calls", ())) for message in prompt)
            _check("messages", calls, 4096, "tool calls")


def check_encoder_inputs(prompts: list[Any]) -> None:
    """An encoder reads a prompt in one step, whose time grows with the square of its length."""
    for prompt in prompts:
        if isinstance(prompt, str) or isinstance(prompt[0], dict):
            texts = [prompt] if isinstance(prompt, str) else [m["content"] for m in prompt]
            _check("prompt", sum(map(len, texts)), 2**15, "characters for an encoder")
        else:
            _check("prompt", len(prompt), 2**13, "tokens for an encoder")


def check_continuations(continuations: list[str]) -> None:
    """The playground gets every token of them at once, each with its alternatives."""
    _check("continuations", len(continuations), 256, "texts")
    _check("continuations", sum(map(len, continuations)), 2**13, "characters")


def check_sizes(fields: Json, options: Json, prompts: int) -> None:
    if not isinstance(options.get("json_schema", {}), dict):  # as text, it could nest at will
        raise FieldError("json_schema", "json_schema should be an object.")
    for name in "n", "best_of", "width":
        _check(name, branches := fields.get(name), 256)
        if isinstance(branches, int):
            _check(name, branches * prompts, 4096, f"sequences to grow over {prompts:,} prompts")
    for name in "max_tokens", "max_completion_tokens":
        _check(name, fields.get(name), 2**20)  # only a sliding context can get there
    for name in "logprobs", "top_logprobs":
        _check(name, fields.get(name), 64)
    stops = stop if isinstance(stop := options.get("stop", []), list) else [stop]
    _check("stop", len(stops), 64, "strings")
    longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
    _check("stop", longest, 1024, "characters in one string")
    for name in options.keys() & {*CONSTRAINTS, "chat_template_kwargs"}:
        length = len(json.dumps(options[name], ensure_ascii=False))
        field = "response_format" if fields.get(name) is None else name
        limit = 2**14 if name == "regex" else 2**17  # compiling a regex can take quadratic time
        _check(field, length, limit, "characters")
    _check_lists(options)
    if options.get("token_healing") and options.keys() & CONSTRAINTS:
        _check("token_healing", prompts, 16, "prompts that each need the constraint compiled")


def check_dry(prompts: list[Any], options: Json) -> None:
    """Each sequence keeps the places where its last token occurs, which may be all there are."""
    if not options.get("dry_multiplier"):
        return
    window, sequences = (
        options.get("dry_penalty_last_n"),
        options.get("width") or options.get("n", 1),
    )
    if isinstance(sequences, int):
        most = window if isinstance(window, int) and window >= 0 else _DRY_PLACES + 1
        places = sequences * sum(min(_length(prompt), most) for prompt in prompts)
        what = "places to search (prompt lengths, up to dry_penalty_last_n, times n or width)"
        _check("dry_multiplier", places, _DRY_PLACES, what)
    if isinstance(bias := options.get("logit_bias"), dict):  # it is sent anew with DRY's own
        _check("logit_bias", len(bias), 1024, "entries beside dry_multiplier")


def check_echo(request: CompletionRequest) -> None:
    """An answer that repeats its prompts grows with n, at no cost to the engine."""
    if request.chat:
        return
    if request.return_token_ids:
        what = "entries (prompt lengths, times n)"
        _check("return_token_ids", sum(map(len, request.prompts)) * request.n, 2**23, what)
    if request.echo or request.prompt_logprobs:
        entries = request.n * (1 + request.options.get("top_logprobs", 0))
        name = "echo" if request.echo else "prompt_logprobs"
        what = "entries (prompt lengths, times n, times logprobs + 1)"
        _check(name, sum(map(len, request.prompts)) * entries, 2**23, what)


def check_scored_prompts(request: CompletionRequest, encode: Callable[..., list[int]]) -> None:
    """A prompt's scores and alternatives take as much memory as an answer's."""
    if not request.options.get("prompt_logprobs"):
        return
    entries = 1 + request.options.get("top_logprobs", 0)
    # Most need not be tokenised to tell: a character is four tokens at most.
    if request.chat or 4 * sum(map(len, request.prompts)) * entries > _ANSWER_LOGPROBS:
        options = {k: v for k, v in request.options.items() if k in TAKES["prefill"]}
        tokens = sum(len(encode(prompt, **options)) for prompt in request.prompts if prompt)
        what = "entries (prompt tokens, times logprobs + 1)"
        _check("logprobs", tokens * entries, _ANSWER_LOGPROBS, what)


async def bounded(
    batches: AsyncIterator[list[Event]], logprobs: bool, most_entries: int | None = None
) -> AsyncIterator[list[Event]]:
    """An answer is held until it ends. Most end far short of max_tokens, so it is counted here."""
    tokens, entries, most_entries = 0, 0, most_entries or _ANSWER_LOGPROBS
    async for events in batches:
        for event in events:
            if event.index is not None:  # else a beam that may yet lose
                tokens += len(event.tokens)
                entries += len(event.tokens) + sum(map(len, event.top_logprobs or ()))
        _check("max_tokens", tokens, _ANSWER_TOKENS, "tokens in this answer so far")
        _check("logprobs", entries * logprobs, most_entries, "entries in this answer so far")
        yield events


def _check_lists(options: Json) -> None:
    """The vocabulary is searched for each text in these."""
    words = given if isinstance(given := options.get("bad_words", []), list) else [given]
    _check("bad_words", len(words), 1024, "entries")
    longest = max((len(word) for word in words if isinstance(word, str | list)), default=0)
    _check("bad_words", longest, 64, "characters or ids in one entry")
    if isinstance(breakers := options.get("dry_sequence_breakers"), list):
        _check("dry_sequence_breakers", len(breakers), 32, "strings")


def _length(prompt: Any) -> int:
    """In characters or ids."""
    is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    return sum(map(_characters, prompt)) if is_chat else len(prompt)


def _characters(message: Json) -> int:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
    return len(message["content"]) + len(message.get("reasoning_content", "")) + len(calls)


def _check(name: str, amount: object, limit: int, what: str = "") -> None:
    """An amount that is no integer is left for the library to refuse."""
    if isinstance(amount, int) and amount > limit:
        subject = f"{name} has {amount:,} {what}" if what else f"{name} is {amount:,}"
        raise FieldError(name, f"{subject}, above this server's limit of {limit:,}.", "over_limit")
