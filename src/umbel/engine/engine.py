"""The step loop: schedule, run, hand back. For one thread only; see `EngineThread`."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain
from typing import Any

from umbel.engine.leases import Leases
from umbel.engine.pages import PagePool
from umbel.engine.request import Load, Question, Request
from umbel.engine.scheduler import Plan, schedule
from umbel.protocols import Answer, Batch, Method, Query, Runner, Span


class Engine:
    def __init__(self, runner: Runner, wake: Callable[[], None] = lambda: None) -> None:
        """Any thread calls `wake` when an idle engine has pages to take back in a `step`."""
        self.runner = runner
        self.pool = PagePool(runner.limits.page_size, runner.limits.page_count)
        self.leases = Leases(wake)
        self.running: list[Request] = []  # oldest first
        self._load = Load(runner.limits.free_rows)
        self._waiting: dict[object, deque[Request]] = {}  # by call

    @property
    def busy(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def waiting(self) -> int:
        """Any thread may ask: `list` copies the queues in one piece."""
        return sum(map(len, list(self._waiting.values())))

    def add(self, method: Method[Any], future: Future[Any], call: object = None) -> None:
        """`call` is the same for the requests of one batch."""
        request = Request(method, future, call or future, self.pool, self.leases, self._load)
        self._waiting.setdefault(request.call, deque()).append(request)

    def step(self) -> None:
        self.leases.collect()
        self._admit()
        if not self.running:
            return
        plan = schedule(self.running, self.leases, self.pool, self.runner.limits.batch_rows)
        self._load.branches = len(plan.work)
        try:
            self._run(plan)
        except Exception as error:
            for request in {work.request for work in plan.work.values()}:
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
        for request in self.running:
            if request.future.cancelled():
                request.abort()
        self.running = [request for request in self.running if not request.ended]
        # One call takes half the places at most, and the call with the fewest chooses first.
        places = self.runner.limits.batch_rows
        taken = Counter(request.call for request in self.running) if self._waiting else Counter()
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
        """Run the planned rows, and add a reading for every query that they reach."""
        spans: list[Span] = []
        logit_rows: dict[int, int] = {}  # from a row of the batch to its row of logits
        queries: list[tuple[int, Query]] = []
        askers: list[Question] = []
        first_row = 0
        for branch, (_, question, end) in plan.work.items():
            tokens, source = (
                tuple(branch.tokens[:end]),
                branch.source.view if branch.source else None,
            )
            spans.append(Span(tokens, branch.computed, tuple(branch.pages), source))
            for query in question.queries[len(question.readings) :]:
                if query.position >= end:
                    break
                row = first_row + query.position - branch.computed
                queries.append((logit_rows.setdefault(row, len(logit_rows)), query))
                askers.append(question)
            first_row += end - branch.computed
        encode = tuple(source.view for source in plan.encode)
        logits = self.runner.run(Batch(tuple(spans), tuple(plan.copies), tuple(logit_rows), encode))
        for question, reading in zip(askers, logits.read(queries), strict=True):
            question.readings.append(reading)

    def _hand_back(self, plan: Plan) -> None:
        answers: dict[Request, list[Answer]] = {}
        for source in plan.encode:
            source.commit()
        for branch, (request, question, end) in plan.work.items():
            question.rows_run += end - branch.computed
            branch.commit(end)
            if end == question.end:
                answers.setdefault(request, []).append(request.close_question(question))
        for request, completed in answers.items():
            request.resume(completed)
