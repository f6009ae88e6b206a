"""Decides which tokens the next step computes, and finds pages for them.

There are no prefill and decode phases: rows go to branches whose cache lags the logits asked of
them. Each request gets an equal share, so that none stalls another, and what is left goes to the
oldest. When pages run out, the newest give way, so the oldest branch always advances.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.pages import PagePool
from umbel.engine.request import Request
from umbel.protocols import Batch, History, LogitsResult, PageTables, SamplingBatch, Sequences

_ENCODER_STEPS = 4  # how many steps' worth of rows one step may give to an encoder


class Plan:
    def __init__(self, pool: PagePool, rows: int) -> None:
        self.work: dict[PagedBranch, Request] = {}  # each is computed up to its `stop`
        self.copies: list[tuple[int, int]] = []
        self.encode: dict[PagedSource, None] = {}
        self.spare_rows = rows
        self._encoder_rows = _ENCODER_STEPS * rows
        self._pool = pool
        self._under_way: set[bytes | None] = set()  # the digests of pages that this step begins

    def spend(self, request: Request, rows: int, victims: Iterator[PagedBranch]) -> bool:
        """Give a request's branches up to `rows` more, oldest first. False if pages ran out."""
        for branch in request.branches:
            if rows == 0:
                break
            if not branch.requests:
                continue
            if branch not in self.work:
                if branch.computed != branch.position or branch.length >= branch.private_end:
                    if self._must_wait(branch):
                        continue
                    if not self._reserve(branch, victims):
                        return False
                self.work[branch], branch.stop = request, branch.computed
            taken = branch.end - branch.stop
            if taken > rows:
                taken = rows
            branch.stop += taken
            rows -= taken
            self.spare_rows -= taken
        return True

    def _must_wait(self, branch: PagedBranch) -> bool:
        """For a page that another branch computes now, to share it, or for the encoder."""
        branch.seek(branch.position)
        digest = branch.next_digest() if branch.computed < branch.position else None
        return bool(digest and digest in self._under_way) or not self._may_encode(branch.source)

    def _may_encode(self, source: PagedSource | None) -> bool:
        """An input cannot be read in chunks, so the first is taken however long it is."""
        if not source or not self.encode or source in self.encode:
            return True
        return source.rows_needed <= max(self._encoder_rows, 0)

    def _reserve(self, branch: PagedBranch, victims: Iterator[PagedBranch]) -> bool:
        """Pages for all that is asked, so that a prompt that cannot finish does not start."""
        while branch.pages_needed() > self._pool.available:
            others = (v for v in victims if v.has_pages and v is not branch and v not in self.work)
            if (victim := next(others, None)) is None:
                return False
            victim.drop_pages()
        self.copies += branch.reserve()
        self._under_way.add(branch.next_digest())
        if (source := branch.source) and not source.encoded and source not in self.encode:
            self.encode[source], branch.spent = None, len(source.tokens)
            self._encoder_rows -= len(source.tokens)
        return True


def schedule(
    requests: Sequence[Request], leased: Iterable[PagedBranch], pool: PagePool, rows: int
) -> Plan:
    """Spend at most `rows` rows, which must be at least one for each request."""
    plan = Plan(pool, rows)
    share, hungry = rows // len(requests), []
    for age, request in enumerate(requests):
        before = plan.spare_rows
        has_pages = plan.spend(request, share, _victims(leased, requests, age))
        if before - plan.spare_rows == share:
            hungry.append(request)
        if not has_pages:
            break
    for request in hungry:
        plan.spend(request, plan.spare_rows, iter(()))
    return plan


def _victims(
    leased: Iterable[PagedBranch], requests: Sequence[Request], age: int
) -> Iterator[PagedBranch]:
    """The branches that must give way to a request, in order."""
    yield from leased
    for request in reversed(requests[age:]):
        yield from reversed(request.branches)


def sampling_of(plan: Plan) -> tuple[list[int], SamplingBatch, list[list[LogitsResult]]]:
    """The rows that need logits, what is asked of them, and where each result goes."""
    logit_rows: dict[int, int] = {}  # from a row of the batch to its row of logits
    reached, rows, destinations, first_row = [], [], [], 0
    for branch in plan.work:
        shift, stop = first_row - branch.computed, branch.stop
        for asked in branch.requests[len(branch.results) :]:
            if asked.position >= stop:
                break
            reached.append(asked)
            rows.append(logit_rows.setdefault(asked.position + shift, len(logit_rows)))
            destinations.append(branch.results)
        first_row = shift + stop
    _, *columns = zip(*reached, strict=True) if reached else [()] * len(SamplingBatch._fields)
    return list(logit_rows), SamplingBatch(rows, *columns), destinations


def batch_of(plan: Plan, logit_rows: list[int]) -> Batch:
    branches, stops = list(plan.work), [branch.stop for branch in plan.work]
    new_tokens = [b.tokens(b.computed, stop) for b, stop in zip(branches, stops, strict=True)]
    sources, inputs = [b.source for b in branches if b.source], list(plan.encode)

    def histories() -> list[History]:
        return [
            History(tuple(branch.tokens(0, stop)), branch.source.tokens if branch.source else ())
            for branch, stop in zip(branches, stops, strict=True)
        ]

    return Batch(
        Sequences.of(new_tokens, PageTables.of(stops, [branch.pages for branch in branches])),
        np.array(logit_rows, np.int32),
        np.array(plan.copies, np.int32).reshape(-1, 2),
        histories,
        _tables(sources) if sources else None,
        Sequences.of([each.tokens for each in inputs], _tables(inputs)) if inputs else None,
    )


def _tables(sources: list[PagedSource]) -> PageTables:
    return PageTables.of([len(each.tokens) for each in sources], [each.pages for each in sources])
