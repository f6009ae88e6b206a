"""What Umbel needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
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
    # False leaves out what it would put after a text, since a decoder is to continue that.
    closes_text = True
    # Tokens that swallow the white space before them, and after them.
    strips_left: Set[int] = frozenset()
    strips_right: Set[int] = frozenset()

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

    def is_added(self, token: int) -> bool:
        """Whether it is no part of the vocabulary that ordinary text is split into."""
        return token in self.special_tokens

    @property
    def added_texts(self) -> Collection[str]:
        """Of the added tokens that are not special. Any text that spells one becomes it."""
        return ()

    @property
    def for_output(self) -> "Tokenizer":
        """The one that splits a text as the model writes it. The two have the same ids."""
        return self

    def opens_text(self, prompt: Sequence[int]) -> bool:
        """Whether the next token has a space before it that is no part of the text."""
        return self.adds_leading_space and (
            all(token in self.special_tokens for token in prompt) or prompt[-1] in self.strips_right
        )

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


def warn_of_losses(tokenizer: Tokenizer, parts: Sequence[str | int], ids: Sequence[int]) -> None:
    """`ids` encode `parts`: plain texts, and the special tokens between them."""
    text = "".join(part for part in parts if isinstance(part, str))
    plain = (token for token in ids if token not in tokenizer.special_tokens)
    kept = b"".join(map(tokenizer.token_bytes, plain)).decode(errors="ignore")
    # A change of case or of Unicode form is the tokenizer's way to read a text, and no loss.
    lost = _characters(text) - _characters(kept + " ") if set(text) - set(kept) else set()
    if spaces := set(filter(str.isspace, lost)):
        lost -= spaces - set(_less_swallowed(tokenizer, parts, set(ids)))
    if lost:
        listed = ", ".join(map(repr, sorted(lost)[:8])) + " and more" * (len(lost) > 8)
        warn(f"The tokenizer has no token for {listed}, so the model does not see that.")


def _less_swallowed(tokenizer: Tokenizer, parts: Sequence[str | int], used: set[int]) -> str:
    """The text, without the white space that belongs to the tokens beside it."""
    text = "".join(p if isinstance(p, str) else tokenizer.special_tokens[p] for p in parts)
    for token in used & tokenizer.strips_left:
        *before, last = text.split(name := tokenizer.token_text(token).strip() or " ")
        text = name.join([*map(str.rstrip, before), last])
    for token in used & tokenizer.strips_right:
        first, *after = text.split(name := tokenizer.token_text(token).strip() or " ")
        text = name.join([first, *map(str.lstrip, after)])
    return text


def check_in_model(tokenizer: Tokenizer, ids: Sequence[int], vocab_size: int) -> None:
    """A tokenizer may have tokens that the model lacks."""
    if (token := max(ids, default=0)) >= vocab_size:
        raise OptionError(
            f"The text has {tokenizer.token_text(token)!r}, which is the tokenizer's id {token}, "
            f"but the model has only {vocab_size} tokens. Leave it out."
        )


def _characters(text: str) -> set[str]:
    return set(normalize("NFKC", text.replace("▁", " ")).casefold())
