"""Log-probabilities in the protocol's two shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from umbel import Alternative, Completion, Event, Generation
from umbel.openai_api.fields import Json
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's word for it, since JSON has no infinity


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
