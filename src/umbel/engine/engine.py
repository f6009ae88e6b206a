"""The step loop: admit, schedule, run, hand back. For one thread only; see `EngineThread`."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import chain, repeat
from typing import Any

from umbel.engine.batching import batch_of, sampling_of
from umbel.engine.fairness import SLICE_SECONDS, by_claim_to_pages, grant_time, has_place
from umbel.engine.pages import PagePool
from umbel.engine.request import Leases, Request, RequestGroup, Shared
from umbel.engine.scheduler import Plan, schedule
from umbel.protocols import Draft, LogitsResult, Method, Runner


class Engine:
    def __init__(
        self, runner: Runner, wake: Callable[[], None] = lambda: None, draft: Draft | None = None
    ) -> None:
        """Any thread calls `wake` when an idle engine has pages to take back in a `step`."""
        self.runner = runner
        self.pool = PagePool(runner.limits.page_size, runner.limits.page_count)
        self.states = PagePool(1, runner.limits.state_count)
        self.leases = Leases(wake)
        self.running: list[Request] = []  # oldest first
        self.expects_others = False  # then even a lone call's steps are kept short
        self.shared = Shared(
            self.pool, self.states, self.leases, runner.limits.free_rows, time.perf_counter, draft
        )
        self.draft: Engine | None = draft and Engine(draft.runner)
        self._groups: dict[object, RequestGroup] = {}  # by call
        self._future_ended = threading.Event()  # so that no step need ask every future

    @property
    def busy(self) -> bool:
        return bool(self._groups)

    @property
    def waiting(self) -> int:
        """Any thread may ask: `list` copies the groups in one piece."""
        return sum(len(group.waiting) for group in list(self._groups.values()))

    def add(self, method: Method[Any], future: Future[Any], call: object = None) -> None:
        """`call` is the same for the requests of one batch."""
        ended = self._future_ended  # and not the engine, which a kept future must not keep alive
        future.add_done_callback(lambda _: ended.set())
        group = self._groups.setdefault(call or future, RequestGroup(SLICE_SECONDS))
        group.waiting.append(Request(method, future, group, self.shared))

    def step(self) -> None:
        self.leases.collect()
        self._admit()
        groups, started = self._groups.values(), self.shared.clock()
        # While every call's methods are still at work, the batch would only be a part of itself.
        has_run = not all(group.ready for group in groups) and self._compute()
        if groups:
            # A call that waits for pages has no use for the thread, so none waits for it.
            rivals = groups if has_run else [group for group in groups if group.ready] or groups
            grant_time(rivals, self.shared.clock() - started)
            self._resume(reversed(groups))  # a call that has just come waits for no other

    def swap_runner(self, renew: Callable[[], Runner]) -> None:
        """Go on with other weights. Requests carry on, but all that was cached is computed anew."""
        for branch in chain(self.leases, *(request.branches for request in self.running)):
            branch.drop_pages()
        self.pool.clear_index()
        self.states.clear_index()
        self.runner = renew()
        self.shared.free_rows = self.runner.limits.free_rows

    def shut_down(self, error: BaseException) -> None:
        for request in chain(self.running, *(group.waiting for group in self._groups.values())):
            if not request.ended:
                request.abort(error)
        self.running.clear()
        self._groups.clear()
        self.draft = self.shared.draft = None
        del self.runner  # the traceback of some old error may still hold the engine

    def _admit(self) -> None:
        if self._future_ended.is_set():
            self._future_ended.clear()
            for request in self.running:
                if request.future.cancelled():
                    request.abort()
            self._forget_ended()
        places, groups = self.runner.limits.batch_rows, self._groups.values()
        # A request for each call in turn, and the call with the fewest first.
        asking = sorted((g for g in groups if g.waiting), key=lambda group: len(group.running))
        admitted = asking = [group for group in asking if self._admit_one(group, places)]
        while asking:
            asking = [group for group in asking if self._admit_one(group, places)]
        if admitted:
            self._resume(admitted)

    def _admit_one(self, group: RequestGroup, places: int) -> bool:
        if not (group.waiting and has_place(group, len(self._groups), len(self.running), places)):
            return False
        request = group.waiting.popleft()
        if request.future.cancelled():
            request.abort()
        else:
            self.running.append(request)
            group.running.append(request)
            group.ready.append(request)
        return True

    def _compute(self) -> bool:
        """Whether the model ran."""
        groups = self._groups.values()
        order = by_claim_to_pages(self.running, groups, self.pool.total)
        plan = schedule(
            order, groups, self.leases, self.pool, self.runner.limits, self.expects_others
        )
        try:
            if not plan.work:
                # Requests that are at work may hold the pages that the others wait for.
                at_work = any(group.ready for group in groups)
                assert at_work, "a decoding method yielded without asking for logits"
                return False
            self._run(plan)
        except Exception as error:
            for request in set(plan.work.values()) or self.running:
                request.abort(error)
            return False
        self.shared.last_branches = len(plan.work)
        for source in plan.encode:
            source.commit()
        for branch, request in plan.work.items():
            if branch.commit():
                request.hand_back(branch)
        return True

    def _run(self, plan: Plan) -> None:
        """Run the planned rows, and add a result for every request that they reach."""
        logit_rows, sampling, destinations = sampling_of(plan)
        logits = self.runner.run(batch_of(plan, logit_rows, sampling))
        if sampling.rows:
            # As LogitsResult._make, with no Python call for each.
            rows = zip(*logits.sample(sampling), strict=True)
            results = map(tuple.__new__, repeat(LogitsResult), rows)
            for destination, result in zip(destinations, results, strict=True):
                destination.append(result)

    def _resume(self, groups: Iterable[RequestGroup]) -> None:
        """Run the methods that have something to do, for as long as their calls have time."""
        clock = self.shared.clock
        for group in groups:
            if group.ready and group.seconds > 0:
                deadline = self.shared.deadline = clock() + group.seconds
                while group.ready and group.seconds > 0:
                    if group.ready[0].resume():
                        group.ready.popleft()
                    group.seconds = deadline - clock()
        if self.draft and self.shared.for_draft:
            self._run_draft(self.draft)
        self._forget_ended()

    def _run_draft(self, draft: "Engine") -> None:
        """All the requests' guesses are made together, as one call."""
        work, self.shared.for_draft = self.shared.for_draft, []
        started = [
            (request, method, Future[None]()) for request, method in work if not request.ended
        ]
        for _, method, future in started:
            draft.add(method, future, self)
        while draft.busy:
            draft.step()
        for request, _, future in started:
            if (error := future.exception()) and not request.ended:
                request.abort(error)

    def _forget_ended(self) -> None:
        ended = [request for request in self.running if request.ended]
        for request in ended:
            request.group.running.remove(request)
        if ended:
            self.running = [request for request in self.running if not request.ended]
        for call in [call for call, g in self._groups.items() if not (g.running or g.waiting)]:
            del self._groups[call]
