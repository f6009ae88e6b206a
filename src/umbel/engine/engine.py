"""The step loop: schedule, run, hand back. For one thread only; see `EngineThread`."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain, repeat
from typing import Any

from umbel.engine.pages import PagePool
from umbel.engine.request import Leases, Request, Shared
from umbel.engine.scheduler import Plan, batch_of, sampling_of, schedule
from umbel.protocols import LogitsResult, Method, Runner, TreeBranch


class Engine:
    def __init__(self, runner: Runner, wake: Callable[[], None] = lambda: None) -> None:
        """Any thread calls `wake` when an idle engine has pages to take back in a `step`."""
        self.runner = runner
        self.pool = PagePool(runner.limits.page_size, runner.limits.page_count)
        self.leases = Leases(wake)
        self.running: list[Request] = []  # oldest first
        self._shared = Shared(self.pool, self.leases, runner.limits.free_rows)
        self._waiting: dict[object, deque[Request]] = {}  # by call
        self._future_ended = threading.Event()  # so that no step need ask every future

    @property
    def busy(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def waiting(self) -> int:
        """Any thread may ask: `list` copies the queues in one piece."""
        return sum(map(len, list(self._waiting.values())))

    def add(self, method: Method[Any], future: Future[Any], call: object = None) -> None:
        """`call` is the same for the requests of one batch."""
        ended = self._future_ended  # and not the engine, which a kept future must not keep alive
        future.add_done_callback(lambda _: ended.set())
        request = Request(method, future, call or future, self._shared)
        self._waiting.setdefault(request.call, deque()).append(request)

    def step(self) -> None:
        self.leases.collect()
        self._admit()
        if not self.running:
            return
        plan = schedule(self.running, self.leases, self.pool, self.runner.limits.batch_rows)
        self._shared.last_branches = len(plan.work)
        try:
            assert plan.work, "a decoding method yielded without asking for logits"
            self._run(plan)
        except Exception as error:
            for request in set(plan.work.values()) or self.running:
                request.abort(error)
        else:
            self._hand_back(plan)
        self.running = [request for request in self.running if not request.ended]

    def swap_runner(self, renew: Callable[[], Runner]) -> None:
        """Go on with other weights. Requests carry on, but all that was cached is computed anew."""
        for branch in chain(self.leases, *(request.branches for request in self.running)):
            branch.drop_pages()
        self.pool.clear_index()
        self.runner = renew()

    def shut_down(self, error: BaseException) -> None:
        for request in chain(self.running, *self._waiting.values()):
            if not request.ended:
                request.abort(error)
        self.running.clear()
        self._waiting.clear()
        del self.runner  # the traceback of some old error may still hold the engine

    def _admit(self) -> None:
        if self._future_ended.is_set():
            self._future_ended.clear()
            for request in self.running:
                if request.future.cancelled():
                    request.abort()
            self.running = [request for request in self.running if not request.ended]
        # One call takes half the places at most, and the call with the fewest chooses first.
        places = self.runner.limits.batch_rows
        taken = Counter([request.call for request in self.running] if self._waiting else ())
        while self._waiting and len(self.running) < places:
            call = min(self._waiting, key=taken.__getitem__)
            if 2 * taken[call] >= places:
                break
            request = self._waiting[call].popleft()
            if not self._waiting[call]:
                del self._waiting[call]
            request.abort() if request.future.cancelled() else request.resume(None)
            if not request.ended:
                self.running.append(request)
                taken[call] += 1

    def _run(self, plan: Plan) -> None:
        """Run the planned rows, and add a result for every request that they reach."""
        logit_rows, sampling, destinations = sampling_of(plan)
        logits = self.runner.run(batch_of(plan, logit_rows))
        if sampling.rows:
            # As LogitsResult._make, with no Python call for each.
            rows = zip(*logits.sample(sampling), strict=True)
            results = map(tuple.__new__, repeat(LogitsResult), rows)
            for destination, result in zip(destinations, results, strict=True):
                destination.append(result)

    def _hand_back(self, plan: Plan) -> None:
        completed: dict[Request, list[TreeBranch]] = {}
        for source in plan.encode:
            source.commit()
        for branch, request in plan.work.items():
            if branch.commit():
                completed.setdefault(request, []).append(branch)
        for request, branches in completed.items():
            request.resume(branches)
