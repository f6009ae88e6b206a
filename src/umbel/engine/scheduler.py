"""Decides which tokens the next step computes, and finds pages for them.

There are no prefill and decode phases: rows go to branches whose cache lags the logits asked of
them. A call's share is split evenly among its requests, and what is left goes to the oldest.
When pages run out, the requests with the least claim give way.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.fairness import HEAVIEST, share_rows
from umbel.engine.pages import PagePool
from umbel.engine.request import Request, RequestGroup
from umbel.protocols import Limits

_ENCODER_STEPS = 4  # how many steps' worth of rows one step may give to an encoder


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

    def group_by_adapter(self) -> None:
        """Then the rows of each are one run, and its weights are read once."""
        if any(map(attrgetter("adapter"), self.work)):
            order = sorted(self.work, key=lambda each: each.adapter.name if each.adapter else "")
            self.work = {branch: self.work[branch] for branch in order}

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
        while not branch.fits():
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
    expects_others: bool,
) -> Plan:
    """`order` has the requests by their claim to pages."""
    plan, hungry = Plan(order, leased, pool, limits.batch_rows), []
    plan.spare_rows, quotas, room = share_rows(groups, limits.batch_rows, expects_others)

    def offer(rank: int, rows: int) -> tuple[int, bool]:
        """How many of them the request took, and whether it had the pages that it needed."""
        request, before = order[rank], plan.spare_rows
        if rows == 0 or room[request.group] <= 0:
            return 0, True
        weight = min(1 + request.context() // limits.heavy_context, HEAVIEST)
        has_pages = plan.spend(rank, min(rows, -(-room[request.group] // weight)))
        taken = before - plan.spare_rows
        room[request.group] -= taken * weight
        return taken, has_pages

    left = quotas.copy()
    for rank, request in enumerate(order):
        group = request.group
        share = min(quotas[group] // len(group.running) or 1, left[group])
        taken, has_pages = offer(rank, share)
        left[group] -= taken
        if taken == share:
            hungry.append(rank)
        if not has_pages:
            break
    for rank in hungry:
        offer(rank, plan.spare_rows)
    plan.group_by_adapter()
    return plan
