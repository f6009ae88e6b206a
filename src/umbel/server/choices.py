"""One choice of an answer, whole or in chunks, for each of the two endpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar, NamedTuple

from umbel import Alternative, Completion, Event, Generation
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import Json
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's word for it, since JSON has no infinity


@dataclass
class ChoiceWriter(ABC):
    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    request: CompletionRequest
    index: int
    prompt: Generation  # for what it says of the prompt; it may have no completions yet
    tokenizer: Tokenizer

    @abstractmethod
    def opening(self) -> Json | None:
        """What a stream sends before the first token."""

    def has_news(self, event: Event) -> bool:
        return bool(event.text)

    @abstractmethod
    def chunk(self, event: Event) -> Json: ...

    @abstractmethod
    def whole(self, completion: Completion) -> Json: ...

    def _with(self, part: Completion | Event | None, **content: object) -> Json:
        choice = {"index": self.index, **content, "finish_reason": part and part.finish_reason}
        if isinstance(part, Completion):
            choice |= {"score": finite(part.score), "seed": self.prompt.seed}
        if self.request.prompt_logprobs and not isinstance(part, Event):
            scores = self.prompt.prompt_logprobs or ()
            choice["prompt_logprobs"] = [score and finite(score) for score in scores]
        if self.request.return_token_ids:
            choice["token_ids"] = [position.token for position in generated(part)] if part else []
            if not self.request.chat and not isinstance(part, Event):
                choice["prompt_token_ids"] = self.prompt.prompt_tokens
        return choice


@dataclass
class ChatWriter(ChoiceWriter):
    id_prefix, answer_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __post_init__(self) -> None:
        self._call_numbers = count()

    def opening(self) -> Json:
        return self._with(None, delta={"role": "assistant", "content": ""}, logprobs=None)

    def has_news(self, event: Event) -> bool:
        return bool(event.content or event.reasoning or event.tool_calls)

    def chunk(self, event: Event) -> Json:
        calls = [{"index": next(self._call_numbers), **c.to_openai()} for c in event.tool_calls]
        parts = {"content": event.content, "reasoning_content": event.reasoning}
        delta = {name: part for name, part in (parts | {"tool_calls": calls}).items() if part}
        return self._with(event, delta=delta or {"content": ""}, logprobs=self._logprobs(event))

    def whole(self, completion: Completion) -> Json:
        message = completion.message | {"refusal": None}
        if completion.tool_calls and not completion.content:
            message["content"] = None
        return self._with(completion, message=message, logprobs=self._logprobs(completion))

    def _logprobs(self, part: Completion | Event) -> Json | None:
        if not self.request.logprobs:
            return None
        return chat_logprobs(generated(part), self.tokenizer)


@dataclass
class TextWriter(ChoiceWriter):
    id_prefix, answer_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __post_init__(self) -> None:
        given = self.request.prompts[self.index // self.request.n] if self.request.echo else ""
        self._echo = given if isinstance(given, str) else self.tokenizer.decode(given)
        prompt, skips = (
            self.prompt.prompt_tokens,
            self.request.options.get("skip_special_tokens", True),
        )
        healed = self.prompt.healed_token
        self._decoder = IncrementalDecoder(
            self.tokenizer, prompt, skip_special=skips, healed=healed
        )
        self._offset = len(self._echo)

    def opening(self) -> Json | None:
        wanted = self.request.echo or self.request.prompt_logprobs or self.request.return_token_ids
        return self._text(None, echo=self.request.echo) if wanted else None

    def chunk(self, event: Event) -> Json:
        return self._text(event, echo=False)

    def whole(self, completion: Completion) -> Json:
        return self._text(completion, echo=self.request.echo)

    def _text(self, part: Completion | Event | None, *, echo: bool) -> Json:
        text = self._echo * echo + (part.text if part else "")
        scores = self._logprobs(part, echo=echo) if self.request.logprobs else None
        return self._with(part, text=text, logprobs=scores)

    def _logprobs(self, part: Completion | Event | None, *, echo: bool) -> Json:
        positions = prompted(self.prompt) if echo else []
        tokens = [position.token for position in positions]
        offsets = list(prompt_offsets(tokens, self._echo, self.tokenizer))
        for position in generated(part) if part else ():
            positions.append(position)
            offsets.append(self._offset - self._owed())
            self._offset += len(self._decoder.push(position.token))
        return text_logprobs(positions, offsets, self.tokenizer)

    def _owed(self) -> int:
        """The characters at the echo's end that token healing has yet to spell again."""
        owed = self._decoder.owed
        return len(self._echo.encode()[-owed:].decode(errors="ignore")) if owed else 0


class Position(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: Sequence[Alternative]


def finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, logprob)


def generated(part: Completion | Event) -> list[Position]:
    """An end token is one of them: evaluation clients cut the last entry off without looking."""
    tops = part.top_logprobs or [[] for _ in part.tokens]
    positions = list(map(Position, part.tokens, part.logprobs, tops))
    if part.end_token is not None:
        positions.append(Position(part.end_token, part.end_logprob, part.end_top_logprobs or ()))
    return positions


def prompted(prompt: Generation) -> list[Position]:
    tops = prompt.prompt_top_logprobs or [None] * len(prompt.prompt_tokens)
    scored = zip(prompt.prompt_tokens, prompt.prompt_logprobs or (), tops, strict=True)
    return [Position(token, logprob, top or ()) for token, logprob, top in scored]


def chat_logprobs(positions: Sequence[Position], tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text, data = tokenizer.token_text(token), tokenizer.token_bytes(token)
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    content = [
        entry(token, logprob or 0.0) | {"top_logprobs": [entry(a.id, a.logprob) for a in top]}
        for token, logprob, top in positions
    ]
    return {"content": content, "refusal": None}


def text_logprobs(positions: Sequence[Position], offsets: list[int], tokenizer: Tokenizer) -> Json:
    texts = [tokenizer.token_text(position.token) for position in positions]
    return {
        "tokens": texts,
        "token_logprobs": [p.logprob and finite(p.logprob) for p in positions],
        "top_logprobs": list(map(_by_text, texts, positions)),
        "text_offset": offsets,
    }


def _by_text(text: str, position: Position) -> dict[str, float] | None:
    """The token that was taken is always among them. Of two that read alike, the likelier stays."""
    if position.logprob is None:
        return None
    likeliest: dict[str, float] = {}
    for name, logprob in *((a.text, a.logprob) for a in position.top), (text, position.logprob):
        likeliest.setdefault(name, finite(logprob))
    return likeliest


def prompt_offsets(tokens: Sequence[int], text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """Where each token starts in `text`. A special token that the tokenizer added has no width."""
    decoder, offset = IncrementalDecoder(tokenizer, ()), 0
    for token in tokens:
        yield min(offset, len(text))
        special = tokenizer.special_tokens.get(token, "")
        offset += len(decoder.push(token)) + len(special) * text.startswith(special, offset)
