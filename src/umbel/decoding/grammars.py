"""Schemas, regular expressions and grammars as masks of tokens, through llguidance."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING

from umbel.decoding.constraints import Choices, Constraint
from umbel.decoding.grammar_text import grammar_text, refusal, with_stack_for
from umbel.errors import OptionError, warn
from umbel.options import Options
from umbel.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Of CPU time. A mask cannot be interrupted, so every other request waits for it. The masks of
# ordinary grammars take a hundredth of this.
_MASK_SECONDS = 0.25


class Matcher:
    """How far one text has come through a grammar."""

    def __init__(self, name: str, matcher: "LLMatcher", slow_masks: Iterator[int]) -> None:
        self.name = name  # of the option
        self._matcher = matcher
        self._slow_masks = slow_masks  # a count that forks share
        self._check()

    @property
    def valid(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and self.valid

    def fork(self) -> "Matcher":
        return Matcher(self.name, self._matcher.deep_copy(), self._slow_masks)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def mask(self) -> bytearray:
        started = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        # One may be no fault of the grammar: it can build a tokenizer's tables, or collect garbage.
        if time.thread_time() - started > _MASK_SECONDS and next(self._slow_masks):
            raise refusal(
                self.name,
                f"finding the tokens that may come next took over the limit of {_MASK_SECONDS} "
                "seconds. Make it less ambiguous, so that a text has only one reading",
            )
        return mask

    def _check(self) -> None:
        # A matcher never raises, and the mask of a broken one looks like a clean stop.
        if not self._matcher.is_error():
            return
        error = self._matcher.get_error()
        if "NoExtension" in error:
            raise OptionError(f"{self.name} needs text that the model's vocabulary cannot spell.")
        raise refusal(self.name, error)


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def compile(
        self,
        options: Options,
        matcher: Callable[[str, str], Matcher],
        *,
        opens_text: bool,
        healed: str,
        lead: int | None,
        can_end: bool,
    ) -> Constraint | None:
        """With `opens_text`, the tokens start with a space, as they did in training. With
        `healed`, they start with that end of the prompt.

        `lead` is a forced token that comes before them. Only a model with an end token `can_end`.
        `matcher` is the method of that name, or a cache of it.
        """
        if (name := options.constraint_name) is None:
            return None
        if lead is not None and lead not in self._tokenizer.special_tokens:
            raise OptionError(
                f"{name} cannot hold, since the model's forced_bos_token_id starts every text "
                f"with {self._tokenizer.token_text(lead)!r}. Leave {name} out."
            )
        if options.choices is not None:
            vocabulary = self._tokenizer, self._vocab_size
            fewest = options.min_tokens, lead is not None
            choices = Choices(options.choices, " " * opens_text, *vocabulary, *fewest, healed)
            if not can_end and (short := choices.unfinished):
                warn(
                    f"choices has {short[0]!r}, which starts another choice. The model has no end "
                    "token, so it cannot stop there. Close each choice, as with a full stop."
                )
            return choices
        grammar = grammar_text(name, getattr(options, name))
        return matcher(name, after_text(healed or " " * opens_text, grammar))

    def matcher(self, name: str, grammar: str) -> Matcher:
        """Its errors name this option."""
        from llguidance import LLMatcher, LLParserLimits  # only a grammar pays for the import

        limits = LLParserLimits(verbose_errors=False)
        build = partial(LLMatcher, self._vocabulary, grammar, log_level=0, limits=limits)
        return Matcher(name, with_stack_for(name, grammar, build), count())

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
        self.special_token_ids = [*(t for t in tokenizer.special_tokens if t < vocab_size), *unused]
        self.eos_token_id, self.bos_token_id = vocab_size, None
        self._tokenizer = tokenizer
        self._single_bytes = {piece: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for as much of `text` as the vocabulary can spell."""
        tokens = []
        for token in self._tokenizer.encode_fragment(text.decode()):
            if token >= self.eos_token_id or not text.startswith(self.tokens[token]):
                break
            tokens.append(token)
            text = text[len(self.tokens[token]) :]
        # SentencePiece drops a space at the end of a text, though it has a token for one.
        while text[:1] in self._single_bytes:
            tokens.append(self._single_bytes[text[:1]])
            text = text[1:]
        return tokens


def after_text(text: str, grammar: str) -> str:
    """A grammar for this text, and then one of the given grammar's."""
    if not text:
        return grammar
    is_lark = not grammar.lstrip().startswith("{")
    first, *rest = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    start = {"lark_grammar": f"start: {json.dumps(text, ensure_ascii=False)} @text"}
    return json.dumps({"grammars": [start, first | {"name": "text"}, *rest]})
