"""One prompt, with everything that a method needs to continue it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umbel.decoding.bad_words import WordsBegun
from umbel.decoding.constraints import Constraint
from umbel.decoding.dry import Repeats
from umbel.decoding.penalties import Ngrams
from umbel.options import Options
from umbel.protocols import Lease, LogitsRequest, Lora, SamplingParams, Top, Tree, TreeBranch
from umbel.results import Alternative, Event
from umbel.text.replies.parser import ReplyParser
from umbel.text.tokenizer import Tokenizer


class Healed(NamedTuple):
    """The token that `token_healing` took off a prompt's end."""

    token: int
    text: str
    extensions: bytes  # a mask of the tokens that start with that text


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]  # what the decoder reads
    source: tuple[int, ...] = ()  # what the encoder reads, if there is one
    lease: Lease | None = None  # on a branch with just these tokens
    adapter: Lora | None = None
    healed: Healed | None = None

    @property
    def healed_token(self) -> int | None:
        return None if self.healed is None else self.healed.token

    @property
    def given(self) -> list[int]:
        """The ids that the user's prompt stands for."""
        return list(self.source or self.tokens)

    @cached_property
    def characters(self) -> str:
        """Those ids with a character for each, so that `str.rfind` can search them."""
        return as_characters(self.source or self.tokens)

    def root(self, tree: Tree, *, use_cache: bool = True) -> TreeBranch:
        if self.lease and use_cache:
            return tree.fork(self.lease.branch)
        return tree.plant(
            self.tokens, source=self.source, use_cache=use_cache, adapter=self.adapter
        )


def as_characters(tokens: Sequence[int]) -> str:
    codes = np.array(tokens, "<u4") % (sys.maxunicode + 1)
    return str(codes.tobytes(), "utf-32-le", "surrogatepass")


class Window(NamedTuple):
    """The sliding context: which part of a sequence the model sees."""

    length: int
    stride: int = 1

    def start(self, tokens: int) -> int:
        """The first token that is seen when predicting what follows so many."""
        return max(-((self.length - tokens) // self.stride) * self.stride, 0)


@dataclass(frozen=True)
class Task:
    # These are the same for all the prompts that have the same options.
    options: Options
    end_tokens: frozenset[int]
    tokenizer: Tokenizer
    vocab_size: int
    spellable: bytes | None  # a mask of the ids that the tokenizer has, unless it has them all
    window: Window
    emit: Callable[[Event], None] | None

    prompt: Prompt
    index: int  # in the batch
    seed: int
    max_tokens: int  # the option, or less at the context's edge
    # As they stand after the prompt. They are copied, and never changed.
    constraint: Constraint | None
    ngrams: Ngrams | None
    repeats: Repeats | None
    bad_words: WordsBegun | None
    forced: Mapping[int, int]  # by step, the tokens that the model's settings leave no choice about
    parser: ReplyParser | None  # for a reply that may have reasoning or tool calls

    def position_after(self, generated: int) -> int:
        """In a branch, of its last token when so many follow the prompt."""
        total = len(self.prompt.tokens) + generated
        return total - 1 - (self.window.start(total) if total > self.window.length else 0)

    def follow(self, branch: TreeBranch, generated: Sequence[int]) -> None:
        """Bring a branch that is one token behind up to date, sliding its window if need be."""
        prompt, window = self.prompt.tokens, self.window
        total = len(prompt) + len(generated)
        if total <= window.length or (start := window.start(total)) == window.start(total - 1):
            branch.extend(generated[-1:])
        else:
            branch.restart([*prompt[start:], *generated[max(start - len(prompt), 0) :]])

    def scoring(self, position: int, target: int) -> LogitsRequest:
        return LogitsRequest(position, self._scoring_params, target=target)

    def alternatives(self, top: Top) -> list[Alternative]:
        return [Alternative(token, self.tokenizer.token_text(token), p) for token, p in top]

    @cached_property
    def _scoring_params(self) -> SamplingParams:
        return SamplingParams(top_logprobs=self.options.top_logprobs)
