"""What the options that speak of text need from a vocabulary. Each part is made on first use."""

from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np

from umbel.decoding.bad_words import BadWords
from umbel.decoding.dry import DEFAULT_BREAKERS, Breakers
from umbel.decoding.masks import in_both, packed
from umbel.decoding.task import Healed
from umbel.errors import OptionError, warn
from umbel.options import Options
from umbel.text.token_index import TokenIndex
from umbel.text.tokenizer import Tokenizer

_REMEMBERED = 8  # a server's clients, and a job's rows, mostly send the same lists again


class Lexicon:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, spellable: bytes | None) -> None:
        self._tokenizer, self._vocab_size, self._spellable = tokenizer, vocab_size, spellable
        self._bad_words = lru_cache(_REMEMBERED)(self._compile_words)
        self._breakers = lru_cache(_REMEMBERED)(self._compile_breakers)
        self._extensions = lru_cache(16 * _REMEMBERED)(self._mask_of_extensions)

    def bad_words(self, options: Options, end_tokens: frozenset[int]) -> BadWords | None:
        words = tuple(w if isinstance(w, str) else tuple(w) for w in options.bad_words)
        return self._bad_words(words, end_tokens) if words else None

    def breakers(self, options: Options) -> Breakers | None:
        """None unless DRY is on."""
        if not (options.dry_multiplier and options.dry_penalty_last_n):
            return None
        texts = options.dry_sequence_breakers
        return self._breakers(DEFAULT_BREAKERS if texts is None else tuple(texts))

    def healed(self, token: int, end_tokens: Collection[int]) -> Healed | None:
        """For a prompt's last token. None for one that is no piece of a text to go on with."""
        if self._tokenizer.is_added(token) or token in end_tokens:
            return None
        try:
            text = self._tokenizer.token_bytes(token).decode()
        except UnicodeDecodeError:
            return None
        return Healed(token, text, self._extensions(text)) if text else None

    def warn_of_a_last_space(self, token: int) -> None:
        """Where a word's token has the space before it, a lone space rules out nearly all words."""
        if self._tokenizer.token_bytes(token).endswith(b" ") and self._spaces_start_words:
            warn(
                "The prompt ends in a space, which the model expects at the start of the next "
                "token. Remove it, or set token_healing."
            )

    @cached_property
    def _spaces_start_words(self) -> bool:
        try:
            tokens = self._tokenizer.encode_fragment(" the")
        except OptionError:  # a vocabulary of a few characters
            return False
        pieces = map(self._tokenizer.token_bytes, tokens)
        return any(piece.startswith(b" t") for piece in pieces)

    @cached_property
    def _index(self) -> TokenIndex:
        return TokenIndex(self._tokenizer, self._vocab_size)

    def _compile_words(
        self, words: tuple[str | tuple[int, ...], ...], end_tokens: frozenset[int]
    ) -> BadWords:
        index = self._index if any(isinstance(word, str) for word in words) else None
        return BadWords(
            words, end_tokens, self._tokenizer, index, self._vocab_size, self._spellable
        )

    def _compile_breakers(self, texts: tuple[str, ...]) -> Breakers:
        return Breakers(texts, self._tokenizer, self._index)

    def _mask_of_extensions(self, text: str) -> bytes:
        allowed, span = np.zeros(self._vocab_size, bool), self._index.starting_with(text.encode())
        allowed[self._index.ids[span.start : span.stop]] = True
        return in_both(self._spellable, packed(allowed))
