"""Decides which tokens the next step computes, and finds pages for them.

There are no prefill and decode phases: rows go to branches whose cache lags their question. Each
request gets an equal share, so that none stalls another, and what is left goes to the oldest. When
pages run out, the newest give way, so the oldest branch always advances.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from umbel.engine.branch import PagedBranch
from umbel.engine.pages import PagePool
from umbel.engine.request import Question, Request
from umbel.engine.source import PagedSource

_ENCODER_STEPS = 4  # how many steps' worth of rows one step may give to an encoder


class Work(NamedTuple):
    """Compute the question's branch from its `computed` up to token `end`."""

    request: Request
    question: Question
    end: int


class Plan:
    def __init__(self, pool: PagePool, rows: int) -> None:
        self.work: dict[PagedBranch, Work] = {}
        self.copies: list[tuple[int, int]] = []
        self.encode: dict[PagedSource, None] = {}
        self.spare_rows = rows
        self._encoder_rows = _ENCODER_STEPS * rows
        self._pool = pool
        self._under_way: set[bytes | None] = set()

    def spend(self, request: Request, rows: int, victims: Iterator[PagedBranch]) -> bool:
        """Give a request's branches up to `rows` more, oldest first. False if pages ran out."""
        for branch, question in request.branches.items():
            if rows == 0:
                break
            if question is None:
                continue
            if branch not in self.work:
                branch.seek(question.position)
                digest = branch.next_digest()
                if digest and digest in self._under_way and branch.computed < question.position:
                    continue  # another branch computes this page now; share it at the next step
                if not self._may_encode(branch.source):
                    continue
                # Pages for the whole question, so that a prompt that cannot finish does not start.
                if not self._make_room(branch, question.end, victims):
                    return False
                self.copies += branch.reserve(question.end)
                self._under_way.add(digest)
                if branch.source and not branch.source.encoded and branch.source not in self.encode:
                    self.encode[branch.source], question.encoded = None, True
                    self._encoder_rows -= len(branch.source.view.tokens)
            start = self.work[branch].end if branch in self.work else branch.computed
            taken = min(question.end - start, rows)
            self.work[branch] = Work(request, question, start + taken)
            rows -= taken
            self.spare_rows -= taken
        return True

    def _may_encode(self, source: PagedSource | None) -> bool:
        """An input cannot be read in chunks, so the first is taken however long it is."""
        if not source or not self.encode or source in self.encode:
            return True
        return source.rows_needed <= max(self._encoder_rows, 0)

    def _make_room(self, branch: PagedBranch, end: int, victims: Iterator[PagedBranch]) -> bool:
        while branch.pages_needed(end) > self._pool.available:
            others = (v for v in victims if v.has_pages and v is not branch and v not in self.work)
            if (victim := next(others, None)) is None:
                return False
            victim.drop_pages()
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
