"""Decides which tokens the next step computes, and finds pages for them.

There are no prefill and decode phases: rows go to branches whose cache lags the logits asked of
them. Each call gets an equal share, so that none stalls another, and what is left goes to the
oldest. When pages run out, the requests with the least claim give way.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.pages import PagePool
from umbel.engine.request import Request, RequestGroup
from umbel.protocols import (
    Batch,
    History,
    Limits,
    LogitsResult,
    PageTables,
    SamplingBatch,
    Sequences,
)

_Rows: TypeAlias = dict[RequestGroup, int]

_ENCODER_STEPS = 4  # how many steps' worth of rows one step may give to an encoder
# A stream gets one token from each step, and a new call waits for two. So steps are kept short: one
# call has all the rows only when alone, and else a quarter, or a sixteenth while another starts.
_BESIDE_OTHERS, _BESIDE_A_START = 4, 16
_HEAVIEST = 8  # a row with a long context counts as so many at most


class Plan:
    def __init__(
        self, order: Sequence[Request], leased: Iterable[PagedBranch], pool: PagePool, rows: int
    ) -> None:
        self.work: dict[PagedBranch, Request] = {}  # each is computed up to its `stop`
        self.copies: list[tuple[int, int]] = []
        self.encode: dict[PagedSource, None] = {}
        self.spare_rows = rows
        self._encoder_rows = _ENCODER_STEPS * rows
        self._order, self._leased, self._pool = order, leased, pool
        self._under_way: set[bytes | None] = set()  # the digests of pages that this step begins

    def spend(self, rank: int, rows: int) -> bool:
        """Give a request's branches up to `rows` more, oldest first. False if pages ran out."""
        request, has_pages = self._order[rank], True
        asking = [branch for branch in request.branches if branch.requests]
        if len(asking) > 1:  # those that have their pages go first, before they lose them
            asking.sort(key=lambda branch: branch.computed != branch.position)
        for branch in asking:
            if rows == 0:
                break
            if branch not in self.work:
                if branch.computed != branch.position or branch.length >= branch.private_end:
                    if not has_pages or self._must_wait(branch):
                        continue
                    if not (has_pages := self._reserve(branch, self._victims(rank, branch))):
                        continue
                self.work[branch], branch.stop = request, branch.computed
            taken = branch.end - branch.stop
            if taken > rows:
                taken = rows
            branch.stop += taken
            rows -= taken
            self.spare_rows -= taken
        return has_pages

    def _victims(self, rank: int, branch: PagedBranch) -> Iterator[PagedBranch]:
        """For each page that this branch may take, in order, the branch that holds it."""
        request = self._order[rank]
        weaker = (b for other in self._order[:rank:-1] for b in reversed(other.branches))
        yield from self._one_by_one(chain(self._leased, weaker), branch)
        if request is not request.group.running[0]:
            return  # it waits for the call's older requests, which beats running in too little room
        # Beams move in step, so those that have had their turn are the last to be needed again.
        # Their last pages go first, since those are the emptiest.
        idle = [other for other in reversed(request.branches) if not other.requests]
        while idle := [other for other in idle if other.has_pages]:
            yield max(idle, key=attrgetter("computed"))
        if request not in self.work.values():
            yield from self._one_by_one(reversed(request.branches), branch)

    def _one_by_one(
        self, victims: Iterable[PagedBranch], spared: PagedBranch
    ) -> Iterator[PagedBranch]:
        for victim in victims:
            while victim.has_pages and victim is not spared and victim not in self.work:
                yield victim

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
            if (victim := next(victims, None)) is None:
                return False
            victim.drop_last_page()
        self.copies += branch.reserve()
        self._under_way.add(branch.next_digest())
        if (source := branch.source) and not source.encoded and source not in self.encode:
            self.encode[source], branch.spent = None, len(source.tokens)
            self._encoder_rows -= len(source.tokens)
        return True


def schedule(
    order: Sequence[Request],
    groups: Collection[RequestGroup],
    leased: Iterable[PagedBranch],
    pool: PagePool,
    limits: Limits,
) -> Plan:
    """`order` has the requests by their claim to pages."""
    plan, hungry = Plan(order, leased, pool, limits.batch_rows), []
    quotas, room = _quotas(groups, limits.batch_rows)

    def offer(rank: int, rows: int) -> tuple[int, bool]:
        """How many of them the request took, and whether it had the pages that it needed."""
        request, before = order[rank], plan.spare_rows
        weight = min(1 + request.context() // limits.heavy_context, _HEAVIEST)
        has_pages = plan.spend(rank, min(rows, -(-room[request.group] // weight)))
        taken = before - plan.spare_rows
        room[request.group] -= taken * weight
        return taken, has_pages

    left = quotas.copy()
    for rank, request in enumerate(order):
        group = request.group
        share = min(quotas[group] // len(group.running) or 1, left[group])
        taken, has_pages = offer(rank, share) if share and room[group] > 0 else (share, True)
        left[group] -= taken
        if taken == share:
            hungry.append(rank)
        if not has_pages:
            break
    for rank in hungry:
        if plan.spare_rows and room[order[rank].group] > 0:
            offer(rank, plan.spare_rows)
    return plan


def _quotas(groups: Collection[RequestGroup], rows: int) -> tuple[_Rows, _Rows]:
    """For each call, the rows that it is offered first, and the most that it may have."""
    most = rows if len(groups) == 1 else max(rows // _BESIDE_OTHERS, 1)
    quotas, room, spare = dict.fromkeys(groups, 0), dict.fromkeys(groups, most), rows // 2
    # Half of a step is for calls that wait for their first result, the shortest prompt first.
    lags = {group: group.running[0].lag() for group in groups if group.is_new and group.running}
    for group in sorted(lags, key=lags.__getitem__):
        quotas[group] = min(lags[group], most, spare)
        spare -= quotas[group]
    if any(0 < lag == quotas[group] for group, lag in lags.items()):
        room |= {group: max(rows // _BESIDE_A_START, 1) for group in groups if not group.is_new}
    rows -= sum(quotas.values())
    share = rows // len(groups) or 1
    # With more calls than rows, they take turns.
    for turn, group in enumerate(sorted(groups, key=attrgetter("passed_over"), reverse=True)):
        group.passed_over = 0 if turn < rows else group.passed_over + 1
        quotas[group] += share if turn < rows else 0
    return quotas, room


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
