"""A tokenizer.json, run by the `tokenizers` library."""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from umbel.errors import CheckpointError, OptionError
from umbel.text.tokenizer import Tokenizer, check_text

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)
_CHARACTER_OF = {byte: chr(256 + index) for index, byte in enumerate(_OTHERS)}

BYTE_OF = {_CHARACTER_OF.get(byte, chr(byte)): byte for byte in range(256)}
_SECRET = secrets.token_hex(16)
_NO_ID = 2**32 - 1
_LONG_TEXT = 8192  # characters: some milliseconds of work


def spelled(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def _alias(token: int) -> str:
    """A spelling of a special token that no user can type. It never reaches a prompt."""
    return f"<{_SECRET}{token}>"


def _decoder_kinds(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for step in decoder.get("decoders", ()):
        yield from _decoder_kinds(step)


class JsonTokenizer(Tokenizer):
    def __init__(self, inner: tokenizers.Tokenizer, ids: Iterable[int] | None = None) -> None:
        """`ids` are those of all its tokens. To ask the library takes 0.3 seconds for Gemma."""
        # A file may carry the padding and truncation of its training run.
        inner.no_padding()
        inner.no_truncation()
        self._inner = inner
        self._added = inner.get_added_tokens_decoder()
        self.special_tokens = {i: t.content for i, t in sorted(self._added.items()) if t.special}
        self.strips_left = {i for i, token in self._added.items() if token.lstrip}
        self.strips_right = {i for i, token in self._added.items() if token.rstrip}
        ids = set(inner.get_vocab().values() if ids is None else ids)
        self.size = max(ids, default=-1) + 1
        if self.size > 2 * len(ids) + 2**18:  # listing the gaps could take all memory
            raise CheckpointError(
                f"The tokenizer has {len(ids)} tokens, but gives one the id {self.size - 1}. "
                "Repair its file, or get it again."
            )
        self._missing = set(range(self.size)) - ids if len(ids) < self.size else set()
        state = inner.decoder.__getstate__() if inner.decoder else '{"type": null}'
        kinds = set(_decoder_kinds(json.loads(state)))
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self.description = ("byte-level " if self._byte_level else "") + type(inner.model).__name__
        self._bytes: dict[int, bytes] = {}
        self._before, self._after = self._frame()
        self.adds_leading_space = not self._byte_level and self._drops_leading_space()

    def encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        check_text(text)
        if not self._spells_special(text):
            ids = self._encode(self._inner, text)
        elif parse_special:
            ids = self.encode_marked(self.split_special(text))
        else:
            ids = self._encode(self._plain, text)
        before = [] if ids[:1] == self._before else self._before  # the text may have its own BOS
        return [*before, *ids, *self._after * self.closes_text]

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        if not any(self._spells_special(part) for part in parts if isinstance(part, str)):
            text = "".join(self.special_tokens[p] if isinstance(p, int) else p for p in parts)
            ids, marks = self._encode(self._inner, text), [p for p in parts if isinstance(p, int)]
            if [token for token in ids if token in self.special_tokens] == marks:
                return ids
        # Some text spells a special token, or a real one was missed. Encoding the parts one by one
        # would change the spaces at their edges, so the real special tokens go by aliases in a
        # tokenizer that knows no others.
        marked, token_of = self._marked
        ids = [token_of.get(t, t) for t in self._encode(marked, self._with_aliases(parts))]
        rest = iter(ids)  # there may be more of them, since the unknown token is special too
        if not all(part in rest for part in parts if isinstance(part, int)):
            raise OptionError(  # or the model would read an alias as text
                "The tokenizer cannot find its special tokens beside this text. Leave out any "
                "text that spells one."
            )
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def missing_ids(self) -> Collection[int]:
        return self._missing

    def is_added(self, token: int) -> bool:
        return token in self._added

    @property
    def added_texts(self) -> Collection[str]:
        return [token.content for token in self._added.values() if not token.special]

    def _spells_special(self, text: str) -> bool:
        return any(special in text for special in self.special_tokens.values())

    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that it puts before a text, and after it."""
        stand_in = self._inner.encode("", add_special_tokens=False)
        stand_in.pad(1, pad_id=_NO_ID)
        ids: list[int] = self._inner.post_process(stand_in).ids
        if ids.count(_NO_ID) != 1:
            raise CheckpointError(
                "The tokenizer's post_processor should have one place for the text. Repair its "
                "file, or get it again."
            )
        return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]

    def _with_aliases(self, parts: Sequence[str | int]) -> str:
        """Llama 2's normaliser puts a space before a text, and so before the spelling of a
        `normalized` token. That is then found only after a space, which it swallows."""
        normaliser, pieces, is_spaced = self._inner.normalizer, [], True
        prepends = normaliser and normaliser.normalize_str("a").startswith(("▁", " "))
        for part in parts:
            if isinstance(part, int):
                needs_space = prepends and self._added[part].normalized
                pieces.append(" " * bool(needs_space and not is_spaced) + _alias(part))
                is_spaced = not needs_space  # after any other, the normaliser starts afresh
            elif part:
                pieces.append(part)
                is_spaced = part.endswith((" ", "▁"))
        return "".join(pieces)

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._inner.id_to_token(token)
        if piece is None:
            return b""
        if token in self.special_tokens:
            return self.special_tokens[token].encode()  # the piece may be normalised
        if self._byte_level:
            spelled = token not in self._added and all(char in BYTE_OF for char in piece)
            return bytes(BYTE_OF[char] for char in piece) if spelled else piece.encode()
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders treat a text's first token apart, so decode this one after another.
        once, twice = self._inner.decode([token]), self._inner.decode([token, token])
        return bytes(twice[len(once) :].encode())

    def _drops_leading_space(self) -> bool:
        for token in self._inner.encode("a a", add_special_tokens=False).ids:
            if self.token_bytes(token).startswith(b" "):
                return not self._inner.decode([token]).startswith(" ")
        return False

    @staticmethod
    def _encode(inner: tokenizers.Tokenizer, text: str) -> list[int]:
        """With nothing put around it."""
        check_text(text)
        try:
            if len(text) > _LONG_TEXT:  # only this form lets go of the GIL
                return list(inner.encode_batch([text], add_special_tokens=False)[0].ids)
            return list(inner.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # the library raises nothing narrower
            raise OptionError(f"The tokenizer cannot encode the prompt: {error}.") from error

    def _copy_without_specials(self) -> tokenizers.Tokenizer:
        # A copy, since this switch is state of the whole tokenizer, which threads share.
        state = json.loads(self._inner.to_str())
        if state["model"]["type"] == "Unigram":  # it would find them among its own pieces
            pieces = state["model"]["vocab"]
            own = {token for token in self.special_tokens if token < len(pieces)}
            for token in own:
                pieces[token][0] = _alias(token)
            state["added_tokens"] = [t for t in state["added_tokens"] if t["id"] not in own]
        try:
            copy = tokenizers.Tokenizer.from_str(json.dumps(state))
        except Exception as error:  # two pieces had one id, so one was lost
            raise CheckpointError(f"The tokenizer is damaged ({error}). Get it again.") from None
        copy.encode_special_tokens = True
        return copy

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return self._copy_without_specials()

    @cached_property
    def _marked(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows the aliases, and the real id for each alias's id."""
        marked = self._copy_without_specials()
        marked.add_tokens([self._alias_token(token) for token in self.special_tokens])
        return marked, {marked.token_to_id(_alias(token)): token for token in self.special_tokens}

    def _alias_token(self, token: int) -> tokenizers.AddedToken:
        real = self._added[token]
        return tokenizers.AddedToken(
            _alias(token), lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized
        )


class ByteLevelTokenizer(JsonTokenizer):
    def __init__(
        self,
        vocabulary: Mapping[int, bytes],
        merges: Sequence[tuple[bytes, bytes]],
        special_tokens: Sequence[str],
    ) -> None:
        """GPT-2's kind of BPE. Special tokens that the vocabulary lacks are appended to it."""
        pieces = dict(sorted(vocabulary.items()))
        for token in special_tokens:
            if token.encode() not in pieces.values():
                pieces[max(pieces) + 1] = token.encode()
        names = {token.encode(): token for token in special_tokens}

        def name(piece: bytes) -> str:
            return names.get(piece) or spelled(piece)

        # Two merges can make the same bytes. Encoding then gives the later id, and both decode.
        ids = {name(piece): token for token, piece in pieces.items() if piece}
        pairs = [(spelled(left), spelled(right)) for left, right in dict.fromkeys(merges)]
        pairs = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(list(special_tokens))
        super().__init__(inner)
        self._bytes |= pieces
        self._missing -= {token for token, piece in pieces.items() if piece}

    def as_barts(self) -> JsonTokenizer:
        """Texts stand between <s> and </s>, and <mask> takes the space before it."""
        inner = self._inner
        id_of = {name: token for token, name in self.special_tokens.items()}
        ends = ((name, id_of[name]) for name in ("</s>", "<s>"))
        inner.post_processor = tokenizers.processors.BertProcessing(*ends)
        inner.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, special=True)])
        return JsonTokenizer(inner)
