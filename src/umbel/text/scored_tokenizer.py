"""SentencePiece's BPE from a list of pieces and their scores, as a GGUF file keeps them."""

import re
from collections.abc import Collection, Iterator, Sequence, Set
from functools import cache
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from umbel.text.tokenizer import Tokenizer, check_text

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(2, 7)  # kinds of piece
_SCORE_AND_KIND = np.dtype([("tag_2", "u1"), ("score", "<f4"), ("tag_3", "u1"), ("kind", "u1")])


class ScoredTokenizer(Tokenizer):
    """With `adds_leading_space`, the text after each added token gets a space too."""

    description = "SentencePiece"

    def __init__(
        self,
        texts: Sequence[str],
        scores: NDArray[Any],
        kinds: NDArray[np.uint8],
        *,
        unknown: int,
        frame: tuple[list[int], list[int]],
        adds_leading_space: bool,
        strips_right: Set[int],
    ) -> None:
        def having(*wanted: int) -> list[int]:
            return list(np.flatnonzero(np.isin(kinds, wanted)).tolist())

        self._texts, self._kinds = texts, kinds
        self._before, self._after = frame
        self.adds_leading_space, self.strips_right = adds_leading_space, strips_right
        self.size = len(texts)
        self.special_tokens = {token: texts[token] for token in having(_CONTROL)}
        self._missing = set(having(_UNUSED))
        # The library finds added tokens too, but it would not touch the spaces after them.
        added = having(_USER_DEFINED) if adds_leading_space or strips_right else []
        self._added = {texts[token]: token for token in added}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        # The library never hears of the special tokens, so no text can turn into one.
        plain = np.flatnonzero((kinds != _CONTROL) & (kinds != _UNUSED))
        self._ids: list[int] = [*plain.tolist(), unknown]
        pieces = [texts[token].replace(" ", "▁").encode() for token in self._ids[:-1]]
        model = _model(
            [*pieces, b" "], np.append(scores[plain], 0), np.append(kinds[plain], _UNKNOWN)
        )
        self._inner = SentencePieceProcessor(model_proto=model)

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        ids = super().encode(text, parse_special=parse_special)
        before = [] if ids[:1] == self._before else self._before
        return [*before, *ids, *self._after * self.closes_text]

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        ids: list[int] = []
        for part in self._with_added(parts):
            if isinstance(part, int):
                ids.append(part)
            elif text := part.lstrip() if ids and ids[-1] in self.strips_right else part:
                ids += self.encode_fragment(" " * self.adds_leading_space + text)
        return ids

    def encode_fragment(self, text: str) -> list[int]:
        return [self._ids[piece] for piece in self._inner.encode(check_text(text))]

    def token_bytes(self, token: int) -> bytes:
        if token >= self.size or token in self._missing:
            return b""
        text = self._texts[token]
        if self._kinds[token] == _BYTE:
            return bytes.fromhex(text[3:5])
        return (text if token in self.special_tokens else text.replace("▁", " ")).encode()

    def missing_ids(self) -> Collection[int]:
        return self._missing

    def is_added(self, token: int) -> bool:
        return self._kinds[token] in (_CONTROL, _USER_DEFINED, _UNUSED)

    @property
    def added_texts(self) -> Collection[str]:
        added = np.flatnonzero(self._kinds == _USER_DEFINED).tolist()
        return [self._texts[token] for token in added]

    def _with_added(self, parts: Sequence[str | int]) -> Iterator[str | int]:
        """Texts that stand side by side are joined, and then split at the added tokens."""
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                pieces = self._added_pattern.split("".join(map(str, run)))
                yield from (self._added[p] if i % 2 else p for i, p in enumerate(pieces))
            else:
                yield from run


def _model(pieces: Sequence[bytes], scores: NDArray[Any], kinds: NDArray[Any]) -> bytes:
    """A ModelProto in protobuf's wire format, by the field numbers of sentencepiece_model.proto."""

    @cache
    def head(length: int) -> bytes:
        text = _opening(1, length)
        return _opening(1, len(text) + length + _SCORE_AND_KIND.itemsize) + text

    tails = np.empty(len(pieces), _SCORE_AND_KIND)
    tails["tag_2"], tails["score"], tails["tag_3"], tails["kind"] = (
        2 << 3 | 5,
        scores,
        3 << 3,
        kinds,
    )
    rows = zip(map(head, map(len, pieces)), pieces, tails.view("V7").tolist(), strict=True)
    trainer = _number(3, 2) + _number(35, int(_BYTE in kinds))  # BPE, and byte_fallback
    normaliser = _number(3, 0) + _number(4, 0)  # no add_dummy_prefix or remove_extra_whitespaces
    settings = _opening(2, len(trainer)) + trainer + _opening(3, len(normaliser)) + normaliser
    return b"".join(chain.from_iterable(rows)) + settings


def _opening(field: int, length: int) -> bytes:
    return _varint(field << 3 | 2) + _varint(length)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
