"""Marian's tokenizer: a SentencePiece model for each language, and one vocabulary for both."""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property

from sentencepiece import SentencePieceProcessor

from umbel.text.tokenizer import Tokenizer, check_text

_LANGUAGE = re.compile(">>.*?<<", re.DOTALL)  # a multilingual model's target, as in >>fra<<


class MarianTokenizer(Tokenizer):
    description = "SentencePiece, for Marian"
    adds_leading_space = True

    def __init__(
        self,
        source: SentencePieceProcessor,
        target: SentencePieceProcessor,
        ids: Mapping[str, int],
        special_tokens: Mapping[int, str],
        *,
        eos: int,
        unknown: int,
    ) -> None:
        self._splitter, self._target = source, target
        self._ids, self._eos, self._unknown = ids, eos, unknown
        self.special_tokens = dict(sorted(special_tokens.items()))
        self._pieces = {token: piece for piece, token in ids.items()} | self.special_tokens
        self.size = max(self._pieces) + 1

    @cached_property
    def for_output(self) -> Tokenizer:
        twin = copy(self)
        twin._splitter = self._target
        return twin

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        return super().encode(text, parse_special=parse_special) + [self._eos] * self.closes_text

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += [part] if isinstance(part, int) else self._plain(check_text(part))
        return ids

    def token_bytes(self, token: int) -> bytes:
        piece = self._pieces.get(token, "")
        if self._target.is_byte(self._target.piece_to_id(piece)):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def missing_ids(self) -> Collection[int]:
        return set(range(self.size)) - self._pieces.keys()

    def _plain(self, text: str) -> list[int]:
        code = match[0] if (match := _LANGUAGE.match(text)) else ""
        pieces = [code] * bool(code) + self._splitter.encode_as_pieces(text[len(code) :])
        return [self._ids.get(piece, self._unknown) for piece in pieces]
