"""The two seams of the engine: runners below it, decoding methods above it."""

import os
from array import array
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int32]
IntArray: TypeAlias = "array[int]"  # of int32: it grows as a list does, and is read as memory
Row: TypeAlias = NDArray[np.float32]  # [vocabulary]
Top: TypeAlias = Sequence[tuple[int, float]]  # (token, logprob), likeliest first
Candidate: TypeAlias = tuple[int, float, float]  # token, what it is ranked by, raw log-probability

NO_TOKEN = NO_SLOT = -1


# Choosing tokens.


class Edits(NamedTuple):
    """What one sequence's own history adds to its `SamplingParams`, for one draw."""

    tokens: IntArray = array("i")  # those of its output, once each
    counts: IntArray = array("i")  # how often it has each
    banned: IntArray = array("i")
    allowed: bytes | None = None  # in place of the params' own


@dataclass(frozen=True, eq=False)
class SamplingParams:
    """What to do with a row of logits. A request makes one, so a runner can register it once.

    The edits come first, in the order penalty, bias, mask; then the temperature, top-k, top-p and
    min-p. Of the tokens left, the one with the highest logit plus Gumbel noise wins, and the lowest
    id wins a tie.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; ties at the cut stay
    top_p: float = 1.0
    min_p: float = 0.0
    # The logit of a token in the prompt or the output is divided by it, or multiplied if negative.
    repetition_penalty: float = 1.0
    prompt_tokens: IntArray = field(default_factory=lambda: array("i"))
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans
    allowed: bytes | None = None  # token i is bit i % 8 of byte i // 8
    top_logprobs: int = 0  # how many of the likeliest tokens to report
    candidates: int = 0  # in place of a draw, list so many by their edited log-probabilities
    keep_row: bool = False  # in place of a draw, return the logits

    def penalised(self, edits: Edits) -> Indices:
        """The tokens that the repetition penalty applies to."""
        tokens = self.prompt_tokens + edits.tokens if self.repetition_penalty != 1 else b""
        return np.frombuffer(tokens, np.int32)

    def biases(self, edits: Edits) -> tuple[Indices, NDArray[np.float64]]:
        """Tokens, and what to add to each, in order."""
        tokens, amounts = array("i", self.logit_bias), array("d", self.logit_bias.values())
        if self.presence_penalty or self.frequency_penalty:
            tokens += edits.tokens
            each = np.array(edits.counts, np.float64) * self.frequency_penalty
            amounts.frombytes((-self.presence_penalty - each).tobytes())
        tokens += edits.banned
        return np.asarray(tokens), np.asarray(amounts + array("d", [-np.inf]) * len(edits.banned))


class LogitsRequest(NamedTuple):
    """What to learn from the logits that follow a branch's token at `position`."""

    position: int
    params: SamplingParams = SamplingParams()
    # A token's noise is a hash of these two and its id, so a draw depends on no other draw.
    seed: int = 0  # 64 bits
    step: int = 0
    target: int = NO_TOKEN  # a token to score, in place of a draw
    edits: Edits | None = None


class LogitsResult(NamedTuple):
    """Log-probabilities are the raw model's, whatever the params did."""

    token: int  # drawn, or the target; NO_TOKEN if there was none or every token was banned
    logprob: float
    log_normaliser: float  # not finite if the model's output was not
    top: Top
    candidates: Sequence[Candidate]  # without the banned
    row: Row | None


class SamplingBatch(NamedTuple):
    """A step's `LogitsRequest`s, as a column for each field."""

    rows: Sequence[int]  # each request's index in the batch's `logit_rows`
    params: Sequence[SamplingParams]
    seeds: Sequence[int]
    steps: Sequence[int]
    targets: Sequence[int]
    edits: Sequence[Edits | None]


class SamplerOutput(NamedTuple):
    """Their `LogitsResult`s, as a column for each field."""

    tokens: list[int]
    logprobs: list[float]
    log_normalisers: list[float]
    top: list[Top]
    candidates: list[Sequence[Candidate]]
    rows: list[Row | None]


# Below the engine.


class PageTables(NamedTuple):
    """Where some sequences' keys and values are."""

    lengths: Indices  # [sequences]: in tokens, with those that the batch adds
    pages: Indices  # of all the sequences, end to end
    starts: Indices  # [sequences + 1]: of each sequence in `pages`

    @classmethod
    def of(cls, lengths: Sequence[int], tables: Sequence[IntArray]) -> "PageTables":
        pages = np.frombuffer(b"".join(tables), np.int32)
        return cls(np.array(lengths, np.int32), pages, _starts(tables))


@dataclass(frozen=True, eq=False)
class Lora:
    """An adapter that a runner has packed."""

    name: str
    weights: Any
    # Of the prefix index. It is new at each load, since a name may come back with other weights.
    salt: bytes = field(default_factory=partial(os.urandom, 32))


class AdapterRows(NamedTuple):
    adapter: Lora
    first: int
    end: int


class Sequences(NamedTuple):
    """The ends of some sequences: a row for each token that is not in their pages yet."""

    tokens: Indices  # [rows]
    starts: Indices  # [sequences + 1]: of each sequence in `tokens`
    tables: PageTables
    adapters: Sequence[AdapterRows] = ()  # in the order of the rows; the others have none

    @classmethod
    def of(cls, new_tokens: Sequence[Sequence[int]], tables: PageTables) -> "Sequences":
        return cls(np.fromiter(chain(*new_tokens), np.int32), _starts(new_tokens), tables)

    @property
    def owners(self) -> Indices:
        """[rows]: the sequence that each belongs to."""
        return np.arange(len(self.starts) - 1, dtype=np.int32).repeat(np.diff(self.starts))

    @property
    def positions(self) -> Indices:
        """[rows]"""
        offsets: Indices = (self.tables.lengths - self.starts[1:])[self.owners]
        return np.arange(len(self.tokens), dtype=np.int32) + offsets

    def slots(self, page_size: int) -> NDArray[np.int64]:
        """[rows]: where each one's keys go, counted in tokens from the first page."""
        depths, offsets = np.divmod(self.positions, page_size)
        pages = self.tables.pages[self.tables.starts[self.owners] + depths].astype(np.int64)
        return np.asarray(pages * page_size + offsets)


class History(NamedTuple):
    """All of a sequence, for a runner that ignores the pages."""

    tokens: tuple[int, ...]
    source: tuple[int, ...] = ()  # the encoder's input


class StateSlots(NamedTuple):
    """For recurrent layers. A sequence's last row may write the slot that the sequence reads."""

    reads: Indices  # [sequences]: the state before its rows, or NO_SLOT at its start
    writes: Indices  # [rows]: where the state after it goes, or NO_SLOT


class Batch(NamedTuple):
    """One step's work: first the copies, then the encoder, then the sequences."""

    sequences: Sequences
    logit_rows: Indices
    copies: Indices  # [count, 2]: from page and to page, in order
    histories: Callable[[], Sequence[History]]  # one for each sequence; valid during `run`
    sources: PageTables | None = None  # for each sequence, those of its encoder's input
    encode: Sequences | None = None  # inputs whose pages are to be filled
    states: StateSlots | None = None
    sampling: SamplingBatch | None = None  # what its logits will be asked, to send with the rest


class Logits(Protocol):
    """The logits of a batch's `logit_rows`, wherever they live. Valid until the next batch."""

    def sample(self, batch: SamplingBatch) -> SamplerOutput: ...


class Limits(NamedTuple):
    """What a runner can take."""

    page_size: int  # tokens in a page
    page_count: int
    batch_rows: int  # rows in one batch, which also bounds the logits held at once
    free_rows: int = 1  # a batch of so many takes little longer than a batch of one
    heavy_context: int = 2**62  # attending to so many tokens costs a row as much as the weights do
    state_count: int = 0  # slots for recurrent states: 0, or at least 2


class Runner(Protocol):
    """A model on a device, with its pool of pages."""

    @property
    def limits(self) -> Limits: ...

    def run(self, batch: Batch) -> Logits: ...


class Draft(NamedTuple):
    """A smaller model with the same tokenizer, which guesses ahead."""

    runner: Runner
    vocab_size: int
    context_length: int
    step_cost: float  # the time of its step over that of the model's own


def _starts(parts: Iterable[Sequence[int]]) -> Indices:
    return np.fromiter(accumulate(map(len, parts), initial=0), np.int32)


# Above the engine.


class TreeBranch(Protocol):
    """A token sequence. It must not be changed between `ask` and its results."""

    length: int
    capacity: int  # the most tokens that the cache can hold for it
    results: list[LogitsResult]  # one for each request of the last `ask`

    @property
    def cached_tokens(self) -> int:
        """How many tokens, or of its source if it has one, were in the cache for those results."""

    @property
    def lag(self) -> int:
        """How many tokens are still to be computed for the last `ask`."""

    def tokens(self, start: int = 0, stop: int | None = None) -> Sequence[int]: ...

    def ask(self, requests: Sequence[LogitsRequest]) -> None:
        """At least one, in order of position. Their results come together, at some later yield."""

    def extend(self, tokens: Sequence[int]) -> None: ...

    def truncate(self, length: int) -> None: ...

    def restart(self, tokens: Sequence[int]) -> None:
        """Hold these tokens instead, as a window on a longer text that no prompt will share."""


class Lease:
    """Keeps a branch in the engine for as long as it is itself referenced."""

    def __init__(self, branch: TreeBranch) -> None:
        self.branch = branch


class Tree(Protocol):
    """The branches of one request. Those still in it when the request ends are released."""

    def plant(
        self,
        tokens: Sequence[int],
        *,
        source: Sequence[int] = (),
        use_cache: bool = True,
        adapter: Lora | None = None,
    ) -> TreeBranch:
        """A new branch. Without `use_cache`, it and its forks are recomputed for each `ask`.

        `source` is an encoder's input: it is read once, for the branch and all its forks.
        """

    def fork(self, branch: TreeBranch) -> TreeBranch:
        """A copy that shares the prompt's tokens and every page. `branch` may be a leased one."""

    def release(self, branch: TreeBranch) -> None: ...

    def keep(self, branch: TreeBranch) -> Lease:
        """Take a branch out of the request, for later requests to fork."""

    def spare_rows(self) -> int:
        """How many more tokens each branch could bring to the next step at little cost."""

    def can_guess(self) -> bool:
        """Whether a wrong guess is cheap to undo. With recurrent layers, that takes a state."""

    @property
    def draft(self) -> Draft | None: ...

    def run_on_draft(self, method: "Method[None]") -> None:
        """It runs to its end before the next step, so it may still change what this one asks."""

    def is_overdue(self) -> bool:
        """Whether the request has had its share of the engine's thread for now."""

    def pause(self) -> "Steps[None]":
        """Let other calls have their steps, if it is overdue. Any loop that options can make slow
        has a `yield from tree.pause()`. Results that come meanwhile wait for a plain yield."""


Result = TypeVar("Result")

# A decoding method asks about branches and yields. It is resumed with the branches whose results a
# step completed: at least one, but not always all.
Steps: TypeAlias = Generator[None, Sequence[TreeBranch], Result]
Method: TypeAlias = Callable[[Tree], Steps[Result]]
