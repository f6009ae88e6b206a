"""One prompt, with everything that a method needs to continue it."""

from collections.abc import Callable
from dataclasses import dataclass

from umbel.decoding.constraints import Constraint
from umbel.decoding.window import Window
from umbel.options import Options
from umbel.protocols import Branch, Lease, Tree
from umbel.results import Event
from umbel.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]  # what the decoder reads
    source: tuple[int, ...] = ()  # what the encoder reads, if there is one
    lease: Lease | None = None  # on a branch with just these tokens

    @property
    def given(self) -> list[int]:
        """The ids that the user's prompt stands for."""
        return list(self.source or self.tokens)

    def root(self, tree: Tree, *, use_cache: bool = True) -> Branch:
        if self.lease and use_cache:
            return tree.fork(self.lease.branch)
        return tree.plant(self.tokens, source=self.source, use_cache=use_cache)


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    index: int  # in the batch
    seed: int
    options: Options
    max_tokens: int  # the option, or less at the context's edge
    end_tokens: frozenset[int]
    tokenizer: Tokenizer
    vocab_size: int
    spellable: bytes | None  # a mask of the ids that the tokenizer has, unless it has them all
    window: Window
    constraint: Constraint | None  # at its start; copied, never changed
    emit: Callable[[Event], None] | None
