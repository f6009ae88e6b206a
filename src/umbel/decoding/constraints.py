"""Schemas, regular expressions, choices and grammars as masks of tokens, through llguidance."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from umbel.errors import OptionError
from umbel.options import CONSTRAINTS, Options
from umbel.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Room for any indentation, but a model that likes white space cannot go on for ever.
_JSON_SPACE = r"[\x20\x0A\x0D\x09]{1,20}"


class Constraint:
    """How far one text has come through a grammar."""

    def __init__(self, name: str, matcher: "LLMatcher") -> None:
        self.name = name  # of the option
        self._matcher = matcher
        self._check()

    @property
    def complete(self) -> bool:
        """The text is valid, and nothing can follow it."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def fork(self) -> "Constraint":
        return Constraint(self.name, self._matcher.deep_copy())

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def allowed(self, end_tokens: Collection[int]) -> bytes:
        """A bit for each token. The end tokens are allowed just when the text is valid."""
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        valid = self._matcher.is_accepting()
        for token in end_tokens:
            mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | valid << token % 8
        return bytes(mask)

    def _check(self) -> None:
        # A matcher never raises, and the mask of a broken one looks like a clean stop.
        if not self._matcher.is_error():
            return
        error = self._matcher.get_error()
        if "NoExtension" in error:
            raise OptionError(f"{self.name} needs text that the model's vocabulary cannot spell.")
        raise _refusal(self.name, error)


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def compile(self, options: Options) -> Constraint | None:
        name = next((name for name in options.in_use if name in CONSTRAINTS), None)
        if name is None:
            return None
        from llguidance import LLMatcher, LLParserLimits  # only a constraint pays for the import

        try:
            grammar = self._grammar(options)
        except OptionError:
            raise
        except Exception as error:  # the GBNF converter raises nothing narrower
            raise _refusal(name, str(error)) from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        return Constraint(name, matcher)

    def _grammar(self, options: Options) -> str:
        from llguidance import LLMatcher, grammar_from

        if options.json_schema is not None:
            schema = json.dumps(options.json_schema, allow_nan=False)
            return LLMatcher.grammar_from_json_schema(
                schema, overrides={"whitespace_pattern": _JSON_SPACE}
            )
        if options.regex is not None:
            return LLMatcher.grammar_from_regex(options.regex)
        if options.grammar is not None:
            return grammar_from("gbnf", options.grammar)  # which passes Lark through
        choices = options.choices or ()
        for choice in choices:
            if self._tokenizer_spells(choice) != choice.encode():
                raise OptionError(f"choices has {choice!r}, which the vocabulary cannot spell.")
        escaped = ("".join(f"\\x{{{ord(char):x}}}" for char in choice) for choice in choices)
        return LLMatcher.grammar_from_regex(f"({'|'.join(escaped)})")

    def _tokenizer_spells(self, text: str) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, self._tokenizer.encode_fragment(text)))

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocab_size)))


class _Vocabulary:
    """A tokenizer as llguidance reads it. Its end token is one past the model's vocabulary, so
    that the same tables serve whatever end tokens a request has."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        pieces = [*map(tokenizer.token_bytes, range(vocab_size)), b""]
        unused = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [*tokenizer.special_tokens, *unused]
        self.eos_token_id, self.bos_token_id = vocab_size, None
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for as much of `text` as the vocabulary can spell."""
        tokens = []
        for token in self._tokenizer.encode_fragment(text.decode()):
            if not text.startswith(self.tokens[token]):
                break
            tokens.append(token)
            text = text[len(self.tokens[token]) :]
        return tokens


def _refusal(name: str, reason: str) -> OptionError:
    return OptionError(f"{name} cannot be used: {' '.join(reason.split())[:300].rstrip('.')}.")
