"""What Umbel needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import index

from umbel.errors import OptionError


class Tokenizer(ABC):
    """Text is the concatenation of its tokens' bytes, so streamed and whole decoding agree."""

    description: str
    size: int  # one more than the highest id
    special_tokens: Mapping[int, str]
    # True where encoding puts a space before the text, as SentencePiece does.
    adds_leading_space: bool

    @abstractmethod
    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        """A prompt's ids, with BOS if the tokenizer adds one."""

    @abstractmethod
    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        """Encode plain texts and the special tokens between them as one text. Adds no BOS."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the middle of a text. Empty for an id with no token."""

    @abstractmethod
    def missing_ids(self) -> Collection[int]:
        """The ids below `size` that have no token."""

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """The text of `ids`. Bytes that are not UTF-8 become U+FFFD."""
        pieces = []
        at_start = self.adds_leading_space
        for given in ids:
            try:
                token = index(given)
            except TypeError:
                token = -1
            if not 0 <= token < self.size:
                raise OptionError(f"Token id {given} is unknown: ids are 0 to {self.size - 1}.")
            if token not in self.special_tokens:
                pieces.append(self.token_bytes(token).removeprefix(b" " if at_start else b""))
                at_start = False
            elif not skip_special:
                pieces.append(self.token_bytes(token))
        return b"".join(pieces).decode(errors="replace")

    def encode_fragment(self, text: str) -> list[int]:
        """Plain text from the middle of a longer one: no BOS, and no space put before it."""
        ids = self.encode_marked([text])
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        lead, whole = self.encode_marked(["\n"]), self.encode_marked(["\n" + text])
        return whole[len(lead) :] if whole[: len(lead)] == lead else ids

    def split_special(self, text: str) -> list[str | int]:
        """The plain stretches of a text, and the ids of the special tokens between them."""
        id_of = {name: token for token, name in self.special_tokens.items()}
        pattern = "|".join(map(re.escape, sorted(id_of, key=len, reverse=True))) or "(?!)"
        pieces = re.split(f"({pattern})", text)
        return [id_of[piece] if i % 2 else piece for i, piece in enumerate(pieces)]

    def token_text(self, token: int) -> str:
        r"""One token, for display. Bytes that are not a whole character show as \xNN."""
        return self.token_bytes(token).decode(errors="backslashreplace")
