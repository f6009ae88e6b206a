"""A SentencePiece model file."""

from collections.abc import Collection, Mapping, Sequence

from sentencepiece import SentencePieceProcessor

from umbel.text.tokenizer import Tokenizer, check_text


class SentencePieceTokenizer(Tokenizer):
    description = "SentencePiece"

    def __init__(
        self, model: bytes, added: Mapping[int, str], *, bos: bool, eos: bool, sentinels: int = 0
    ) -> None:
        """`added` are special tokens. T5 has `sentinels` more, numbered from the end."""
        inner = self._inner = SentencePieceProcessor(model_proto=model)
        self._pieces: int = inner.get_piece_size()
        # All at once, so that a damaged piece fails here and not in the middle of a text.
        self._texts: list[str] = inner.id_to_piece(list(range(self._pieces)))
        own = (i for i in range(self._pieces) if inner.is_control(i) or inner.is_unknown(i))
        specials = {i: self._texts[i] for i in own}
        specials |= {self._pieces + sentinels - 1 - i: f"<extra_id_{i}>" for i in range(sentinels)}
        self.special_tokens = dict(sorted({**specials, **added}.items()))
        self.size = max(self._pieces - 1, *self.special_tokens) + 1
        self._before = [inner.bos_id()] if bos and inner.bos_id() >= 0 else []
        self._after = [inner.eos_id()] if eos and inner.eos_id() >= 0 else []
        self.adds_leading_space = "".join(inner.encode_as_pieces("a")).startswith("▁")

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        ids = super().encode(text, parse_special=parse_special)
        before = [] if ids[:1] == self._before else self._before
        after = self._after if self.closes_text and ids[-1:] != self._after else []
        return [*before, *ids, *after]

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        ids: list[int] = []
        has_text = False
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += (
                    self.encode_fragment(part) if has_text else self._inner.encode(check_text(part))
                )
                has_text = True
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token in self.special_tokens or token >= self._pieces:
            return self.special_tokens.get(token, "").encode()
        piece = self._texts[token]
        if self._inner.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def missing_ids(self) -> Collection[int]:
        return set(range(self._pieces, self.size)) - self.special_tokens.keys()
