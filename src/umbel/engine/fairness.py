"""How calls share the engine: its places, its pages and its thread. The scheduler shares rows.

A call is the unit, so a batch of a thousand prompts has no more claim than a single prompt.
"""

from collections.abc import Collection, Sequence

from umbel.engine.request import Request, RequestGroup

# A call that has cost little so far may hold the thread for so long, or for as long as a step.
SLICE_SECONDS = 0.02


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
