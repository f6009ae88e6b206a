"""The two seams of the engine: runners below it, decoding methods above it."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Row: TypeAlias = NDArray[np.float32]  # [vocabulary]
Candidate: TypeAlias = tuple[int, float, float]  # token, what it is ranked by, raw log-probability


class Draw(NamedTuple):
    """How to choose a token from a row of logits. It depends on nothing else.

    The edits come first, in the order penalty, bias, mask; then the temperature, top-k, top-p and
    min-p. Of the tokens left, the one with the highest logit plus Gumbel noise wins, and the lowest
    id wins a tie. A token's noise is a hash of `key` and its id.
    """

    key: int = 0  # 64 bits
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; ties at the cut stay
    top_p: float = 1.0
    min_p: float = 0.0
    penalised: Sequence[int] = ()  # divided by `penalty` if positive, else multiplied
    penalty: float = 1.0
    bias: Sequence[tuple[int, float]] = ()  # (token, amount); -inf bans
    allowed: bytes | None = None  # token i is bit i % 8 of byte i // 8


class Query(NamedTuple):
    """What to learn from the logits that follow the token at `position`."""

    position: int
    draw: Draw | None = None
    target: int | None = None  # a token to score, in place of a draw
    top: int = 0  # how many of the likeliest tokens to report
    keep_row: bool = False
    # In place of drawing, apply the draw's edits to the log-probabilities and list the best.
    ranked: int = 0


class Reading(NamedTuple):
    """The answer to a query. Log-probabilities are the raw model's, whatever the draw did."""

    token: int | None  # drawn, or the target; None if there was none or every token was banned
    logprob: float
    log_normaliser: float  # not finite if the model's output was not
    top: Sequence[tuple[int, float]] = ()  # (token, logprob), likeliest first
    row: Row | None = None
    ranked: Sequence[Candidate] = ()  # best first, without the banned


# Below the engine.


class Source(NamedTuple):
    """An encoder's input, and the pages for the keys and values that the decoder attends to."""

    tokens: tuple[int, ...]
    pages: tuple[int, ...]


class Span(NamedTuple):
    """A sequence in a batch. `tokens[start:]` are its rows; `pages` already hold the rest."""

    tokens: tuple[int, ...]
    start: int
    pages: tuple[int, ...]
    source: Source | None = None


class Batch(NamedTuple):
    """One step's work. Rows are numbered through the spans, in order."""

    spans: tuple[Span, ...]
    copies: tuple[tuple[int, int], ...]  # (from page, to page): done first, in order
    logit_rows: tuple[int, ...]
    encode: tuple[Source, ...] = ()  # those whose pages are to be filled, before the spans run


class Logits(Protocol):
    """The logits of a batch's `logit_rows`, wherever they live. Valid until the next batch."""

    def read(self, queries: Sequence[tuple[int, Query]]) -> list[Reading]:
        """Answer each query from the row with the given index in `logit_rows`."""


class Limits(NamedTuple):
    """What a runner can take."""

    page_size: int  # tokens in a page
    page_count: int
    batch_rows: int  # rows in one batch, which also bounds the logits held at once
    free_rows: int = 1  # a batch of so many takes little longer than a batch of one


class Runner(Protocol):
    """A model on a device, with its pool of pages. One without a cache may ignore the pages."""

    @property
    def limits(self) -> Limits: ...

    def run(self, batch: Batch) -> Logits: ...


# Above the engine.


class Branch(Protocol):
    """A token sequence. It must not be changed while it has an open question."""

    @property
    def tokens(self) -> Sequence[int]: ...

    def extend(self, tokens: Sequence[int]) -> None: ...

    def truncate(self, length: int) -> None: ...

    def restart(self, tokens: Sequence[int]) -> None:
        """Become a window on a longer text. No prompt starts so: it is not indexed."""


class Answer(NamedTuple):
    branch: Branch
    readings: list[Reading]  # one for each query
    cached_tokens: int  # that did not have to be computed: of its source, if it has one


class Lease:
    """Keeps a branch in the engine for as long as it is itself referenced."""

    def __init__(self, branch: Branch) -> None:
        self.branch = branch


class Tree(Protocol):
    """The branches of one request. Those still in it when the request ends are released."""

    def plant(
        self, tokens: Sequence[int], *, source: Sequence[int] = (), use_cache: bool = True
    ) -> Branch:
        """A new branch. Without `use_cache`, it and its forks are recomputed for each question.

        `source` is an encoder's input: it is read once, for the branch and all its forks.
        """

    def fork(self, branch: Branch) -> Branch:
        """A copy that shares every page. `branch` may be a leased one."""

    def release(self, branch: Branch) -> None: ...

    def keep(self, branch: Branch) -> Lease:
        """Take a branch out of the request, for later requests to fork."""

    def ask(self, branch: Branch, queries: Sequence[Query]) -> None:
        """Open a question on a branch: at least one query, in order of position."""

    def capacity(self, branch: Branch) -> int:
        """The most tokens that a question on the branch may reach."""

    def spare_rows(self, branch: Branch) -> int:
        """How many more tokens the branch could bring to the next step at little cost."""


Result = TypeVar("Result")

# A decoding method asks questions and yields. It is resumed with the answers that a step
# completed: at least one, but not always all.
Steps: TypeAlias = Generator[None, list[Answer], Result]
Method: TypeAlias = Callable[[Tree], Steps[Result]]
