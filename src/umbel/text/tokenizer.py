"""What Umbel needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import index
from unicodedata import normalize

from umbel.errors import OptionError, warn


class Tokenizer(ABC):
    """Text is the concatenation of its tokens' bytes, so streamed and whole decoding agree."""

    description: str
    size: int  # one more than the highest id
    special_tokens: Mapping[int, str]
    # True where encoding puts a space before the text, as SentencePiece does.
    adds_leading_space = False

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        """A prompt's ids, with BOS if the tokenizer adds one."""
        check_text(text)
        return self.encode_marked(self.split_special(text) if parse_special else [text])

    @abstractmethod
    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        """Encode plain texts and the special tokens between them as one text. Adds no BOS."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the middle of a text. Empty for an id with no token."""

    def missing_ids(self) -> Collection[int]:
        """The ids below `size` that have no token."""
        return ()

    def without_last(self, special_token: str) -> "Tokenizer":
        """Less its highest id, if that is this token and can be taken out."""
        return self

    def opens_text(self, prompt: Iterable[int]) -> bool:
        """Whether the next token has a space before it that is no part of the text."""
        return self.adds_leading_space and all(token in self.special_tokens for token in prompt)

    def token_for(self, text: str) -> int | None:
        """None unless it is one token."""
        ids = [i for i, special in self.special_tokens.items() if special == text]
        ids = ids or self.encode_fragment(text)
        return ids[0] if len(ids) == 1 else None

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
        for mark in "\n", "☃":  # either stands apart from what follows it, if it is not dropped
            lead, whole = self.encode_marked([mark]), self.encode_marked([mark + text])
            rest = whole[len(lead) :]
            if (
                whole[: len(lead)] == lead
                and b"".join(map(self.token_bytes, rest)) == text.encode()
            ):
                return rest
        return ids

    def split_special(self, text: str) -> list[str | int]:
        """The plain stretches of a text, and the ids of the special tokens between them."""
        id_of = {name: token for token, name in self.special_tokens.items()}
        pattern = "|".join(map(re.escape, sorted(id_of, key=len, reverse=True))) or "(?!)"
        pieces = re.split(f"({pattern})", text)
        return [id_of[piece] if i % 2 else piece for i, piece in enumerate(pieces)]

    def token_text(self, token: int) -> str:
        r"""One token, for display. Bytes that are not a whole character show as \xNN."""
        return self.token_bytes(token).decode(errors="backslashreplace")


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise OptionError(f"encode takes one text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(
            f"The prompt is not valid Unicode: {text[error.start]!r} at index {error.start}. "
            "Decode its source with the right encoding."
        ) from None
    return text


def warn_of_losses(tokenizer: Tokenizer, parts: Iterable[str | int], ids: Sequence[int]) -> None:
    """`ids` encode `parts`: plain texts, and the special tokens between them."""
    text = "".join(part for part in parts if isinstance(part, str))
    plain = (token for token in ids if token not in tokenizer.special_tokens)
    kept = b"".join(map(tokenizer.token_bytes, plain)).decode(errors="ignore")
    # A change of case or of Unicode form is the tokenizer's way to read a text, and no loss.
    if set(text) - set(kept) and (lost := sorted(_characters(text) - _characters(kept + " "))):
        listed = ", ".join(map(repr, lost[:8])) + " and more" * (len(lost) > 8)
        warn(f"The tokenizer has no token for {listed}, so the model does not see that.")


def _characters(text: str) -> set[str]:
    return set(normalize("NFKC", text.replace("▁", " ")).casefold())
