"""How calls share the engine: its places, a step's rows, the pages and the thread's time.

A call is the unit, so a batch of a thousand prompts has no more claim than a single prompt.
"""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import TypeAlias

from umbel.engine.request import Request, RequestGroup

_Rows: TypeAlias = dict[RequestGroup, int]

# A call that has cost little so far may hold the thread for so long, or for as long as a step.
SLICE_SECONDS = 0.02
# A stream gets one token from each step, and a new call waits for two. So steps are kept short: a
# call has a step's rows over these at most, where others may come, are there, and are starting.
_EXPECTING_OTHERS, _BESIDE_OTHERS, _BESIDE_A_START = 2, 4, 16
HEAVIEST = 8  # a row with a long context counts there as so many at most


def fair_shares(total: float, demands: Sequence[float]) -> list[float]:
    """Max-min fairness: small demands are met, and the others split the rest evenly."""
    shares = [0.0] * len(demands)
    for served, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], total / (len(demands) - served))
        total -= shares[index]
    return shares


def has_place(group: RequestGroup, groups: int, running: int, places: int) -> bool:
    """Whether a call may start another request.

    It can always have its share. Past that it takes only free places, and half of all at most.
    """
    taken = len(group.running)
    return 2 * taken < places and (running < places or taken * groups < places)


def share_rows(
    groups: Collection[RequestGroup], rows: int, expects_others: bool
) -> tuple[int, _Rows, _Rows]:
    """The step's rows. For each call, those that it is offered first, and the most it may have."""
    if len(groups) == 1:
        most = max(rows // _EXPECTING_OTHERS, 1) if expects_others else rows * HEAVIEST
        return rows, dict.fromkeys(groups, min(most, rows)), dict.fromkeys(groups, most)
    most = max(rows // _BESIDE_OTHERS, 1)
    quotas, room, spare = dict.fromkeys(groups, 0), dict.fromkeys(groups, most), rows // 2
    # Half of a step is for calls that wait for their first result, the shortest prompt first.
    lags = {group: group.running[0].lag() for group in groups if group.is_new and group.running}
    for group in sorted(lags, key=lags.__getitem__):
        quotas[group] = min(lags[group], most, spare)
        spare -= quotas[group]
    if any(0 < lag == quotas[group] for group, lag in lags.items()):
        most = max(rows // _BESIDE_A_START, 1)
        room |= {group: most for group in groups if not group.is_new}
    promised = sum(quotas.values())
    # Where others may come, all the calls together have no more than one may, or a row each.
    rows = min(rows - promised, max(most, len(groups))) if expects_others else rows - promised
    share = rows // len(groups) or 1
    # With more calls than rows, they take turns.
    for turn, group in enumerate(sorted(groups, key=attrgetter("passed_over"), reverse=True)):
        group.passed_over = 0 if turn < rows else group.passed_over + 1
        quotas[group] += share if turn < rows else 0
    return promised + rows, quotas, room


def by_claim_to_pages(
    requests: Sequence[Request], groups: Collection[RequestGroup], pages: int
) -> Sequence[Request]:
    """First those that fit in their call's share of the pool, then the rest. Both oldest first."""
    if len(groups) == 1:
        return requests
    sizes = {request: request.pages_at_most() for request in requests}
    if sum(sizes.values()) <= pages:
        return requests
    # Room for one sequence of the oldest is set aside, so that no crowd can starve it.
    pages -= max((branch.pages_alone() for branch in requests[0].branches), default=0)
    demands = [sum(sizes[request] for request in group.running) for group in groups]
    room = dict(zip(groups, fair_shares(pages, demands), strict=True))
    within: list[Request] = []
    beyond: list[Request] = []
    for request in requests:
        room[request.group] -= sizes[request]
        (within if room[request.group] >= 0 else beyond).append(request)
    return within + beyond


def grant_time(groups: Collection[RequestGroup], model_seconds: float) -> None:
    """After a step, the calls' methods may have as much time between them as the model took.

    Only what a call has spent above the cheapest call counts, so the thread never stands idle.
    """
    most = max(model_seconds, SLICE_SECONDS)
    cheapest = max(group.seconds for group in groups)
    debts = [cheapest - group.seconds for group in groups]
    paid = debts if sum(debts) <= model_seconds else fair_shares(model_seconds, debts)
    for group, debt, part in zip(groups, debts, paid, strict=True):
        group.seconds = most - debt + part
