"""Any object with `encode` and `decode`. What Umbel needs beyond those, it finds out by trying."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from operator import index
from typing import Any

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer, check_text

_END_OF_TEXT = "<|endoftext|>"
# Between them, these characters have every byte that can be part of a longer one.
_CHARACTERS = range(0x80, 0x800), range(0x800, 0xD800, 7), range(0xE000, 0x110000, 0x3F1)


class ForeignTokenizer(Tokenizer):
    def __init__(self, inner: Any, limit: int, special: Iterable[int | None]) -> None:
        """Its ids are those below `limit` that it can decode."""
        self._inner, self.description = inner, type(inner).__name__
        self._bare: dict[str, bool] = {}  # arguments that keep `encode` from adding anything
        with suppress(TypeError, ValueError):
            taken = inspect.signature(inner.encode).parameters
            self._bare = {n: False for n in ("add_special_tokens", "bos", "eos") if n in taken}
        self._texts = {t: text for t in range(limit) if (text := self._decode([t])) is not None}
        if not self._texts:
            raise OptionError(
                f"{self.description}.decode([0]) gives no text. It should take a list of ids."
            )
        self.size = max(self._texts) + 1
        ends = (token for token, text in self._texts.items() if text == _END_OF_TEXT)
        marks = sorted({token for token in chain(special, ends) if token in self._texts})
        self.special_tokens = {t: self._texts[t] or f"<|{t}|>" for t in marks if t is not None}
        self._bytes: dict[int, bytes] = {}
        self.adds_leading_space = any(
            self.token_bytes(token).startswith(b" ") and not text.startswith(" ")
            for token, text in self._texts.items()
        )

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        ids = super().encode(text, parse_special=parse_special)
        if "add_special_tokens" not in self._bare:
            return ids
        # Whatever it puts around a text, it also puts around an empty one.
        marks = self._encode("", add_special_tokens=True)
        whole = self._encode("a", add_special_tokens=True)
        lead = next((n for n, mark in enumerate(marks) if whole[n] != mark), len(marks))
        before = marks[:lead] if ids[:lead] != marks[:lead] else []
        return [*before, *ids, *(marks[lead:] if self.closes_text else [])]

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        lists = ([p] if isinstance(p, int) else self._plain(p) for p in parts if p != "")
        return list(chain.from_iterable(lists))

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def missing_ids(self) -> Collection[int]:
        return set(range(self.size)) - self._texts.keys()

    def encode_fragment(self, text: str) -> list[int]:
        try:
            return super().encode_fragment(text)
        except OptionError:  # a grammar may offer text that the vocabulary lacks
            return []

    def _plain(self, text: str) -> list[int]:
        """Where it would read a special token, the text is cut in two."""
        for name in self.special_tokens.values():
            if len(name) > 1 and (at := text.find(name)) >= 0:
                return self._plain(text[: at + 1]) + self._plain(text[at + 1 :])
        return self._encode(text)

    def _encode(self, text: str, **arguments: bool) -> list[int]:
        try:
            ids = self._inner.encode(check_text(text), **self._bare | arguments)
            return [index(token) for token in getattr(ids, "ids", ids)]
        except Exception as error:
            raise OptionError(f"The tokenizer cannot encode the prompt: {error!r}.") from error

    def _decode(self, ids: list[int]) -> str | None:
        try:
            text = self._inner.decode(ids)
        except UnicodeDecodeError:
            return "\ufffd"
        except Exception:  # an id that it lacks
            return None
        return text if isinstance(text, str) else None

    def _spell(self, token: int) -> bytes:
        if token in self.special_tokens:
            return self.special_tokens[token].encode()
        once = self._texts.get(token, "")
        # Decoders treat a text's first token apart, so decode this one after another.
        text = (self._decode([token, token]) or once * 2)[len(once) :]
        if token in self._texts and (not text or "\ufffd" in once):
            return self._fragments.get(token, text.encode())
        return text.encode(errors="replace")

    @cached_property
    def _fragments(self) -> Mapping[int, bytes]:
        """The bytes of tokens that are not whole characters."""
        table = getattr(self._inner, "vocab", None)
        if isinstance(table, Mapping) and isinstance(next(iter(table.values()), None), bytes):
            return table
        found: dict[int, bytes] = {}
        for character in map(chr, chain(*_CHARACTERS)):
            with suppress(OptionError):
                data, ids = character.encode(), self._encode(character)
                if len(ids) >= len(data) and self._decode(ids[-len(data) :]) == character:
                    found |= {t: bytes([b]) for t, b in zip(ids[-len(data) :], data, strict=True)}
                elif len(ids) == 2 and len(found.get(ids[1], b"")) == 1:
                    found[ids[0]] = data[:-1]
                elif len(ids) == 2 and len(found.get(ids[0], b"")) == 1:
                    found[ids[1]] = data[1:]
        return found
