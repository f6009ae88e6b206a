"""Decides which tokens the next step computes, and finds pages for them.

There are no prefill and decode phases: rows go to branches whose cache lags their question, oldest
first. When pages run out, the newest give way, so the oldest branch always advances.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.engine.branch import PagedBranch
from umbel.engine.pages import PagePool
from umbel.engine.request import Question, Request


class Work(NamedTuple):
    """Compute the question's branch from its `computed` up to token `end`."""

    request: Request
    question: Question
    end: int


@dataclass
class Plan:
    work: dict[PagedBranch, Work] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)


def schedule(
    requests: Sequence[Request], leased: Iterable[PagedBranch], pool: PagePool, rows: int
) -> Plan:
    """Spend at most `rows` rows, which must be at least one for each request."""
    plan = Plan()
    under_way: set[bytes | None] = set()
    promised = [_short_work(request, rows // len(requests)) for request in requests]
    rows -= sum(promised)
    for age, request in enumerate(requests):
        rows += promised[age]
        for branch, question in request.branches.items():
            if question is None or rows == 0:
                continue
            branch.seek(question.position)
            digest = branch.next_digest()
            if digest and digest in under_way and branch.computed < question.position:
                continue  # an older branch computes this page now; share it at the next step
            # Pages for the whole question, so that a prompt that cannot finish does not start.
            if branch.pages_needed(question.end) > pool.available:
                for victim in _victims(leased, requests[age:]):
                    if victim is not branch and victim not in plan.work:
                        victim.drop_pages()
                        if branch.pages_needed(question.end) <= pool.available:
                            break
                else:
                    return plan
            plan.copies += branch.reserve(question.end)
            end = min(question.end, branch.computed + rows)
            plan.work[branch] = Work(request, question, end)
            under_way.add(digest)
            rows -= end - branch.computed
    return plan


def _short_work(request: Request, share: int) -> int:
    """Rows for the questions that the request can finish within its share of a step.

    They are set aside, so that an older request's long prompt does not stall its stream.
    """
    rows = 0
    for branch, question in request.branches.items():
        if question is not None and rows + question.end - branch.computed <= share:
            rows += question.end - branch.computed
    return rows


def _victims(leased: Iterable[PagedBranch], requests: Sequence[Request]) -> Iterator[PagedBranch]:
    yield from leased
    for request in reversed(requests):
        yield from reversed(request.branches)
