"""Who owns a branch: a call's running decoding method, or a lease that has outlived one."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, cast

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.pages import PagePool
from umbel.engine.recurrent import RecurrentBranch
from umbel.protocols import Draft, Lease, Lora, Method, Steps, TreeBranch


class Leases:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` asks for a call of `collect`, and must be safe in a finaliser."""
        self._wake = wake
        self._branches: dict[PagedBranch, None] = {}  # oldest first
        # A finaliser can run on any thread at any moment, so it only leaves a note.
        self._expired: SimpleQueue[PagedBranch] = SimpleQueue()

    def __iter__(self) -> Iterator[PagedBranch]:
        return iter(self._branches)

    def grant(self, branch: PagedBranch) -> Lease:
        self._branches[branch] = None
        branch.results = []  # which may hold a row of logits
        lease = Lease(branch)
        weakref.finalize(lease, self._expire, branch)
        return lease

    def collect(self) -> None:
        """Release the branches whose leases are gone."""
        while not self._expired.empty():
            branch = self._expired.get()
            del self._branches[branch]
            branch.drop_pages()

    def _expire(self, branch: PagedBranch) -> None:
        self._expired.put(branch)
        self._wake()


@dataclass(slots=True)
class Shared:
    """What all of an engine's requests have in common."""

    pool: PagePool
    states: PagePool  # with no slots, unless the model is recurrent
    leases: Leases
    free_rows: int  # as in `Limits`
    clock: Callable[[], float]
    draft: Draft | None = None
    for_draft: "list[tuple[Request, Method[None]]]" = field(default_factory=list)
    deadline: float = 0.0  # for the method that is running
    last_branches: int = 1  # in the last step; the next is likely to have as many


@dataclass(slots=True, eq=False)
class RequestGroup:
    """The requests of one call."""

    seconds: float  # of the engine's thread that their methods may still take; below 0, a debt
    waiting: "deque[Request]" = field(default_factory=deque)
    running: "list[Request]" = field(default_factory=list)  # oldest first
    ready: "deque[Request]" = field(default_factory=deque)  # those that have something to do
    is_new: bool = True  # it has had no result yet
    passed_over: int = 0  # steps since it was last offered rows


class Request:
    """The `Tree` that a method sees. Its future stays pending, so cancellable, until the end."""

    def __init__(
        self, method: Method[Any], future: Future[Any], group: RequestGroup, shared: Shared
    ) -> None:
        self.future = future
        self.group = group
        self.ended = False
        self.branches: dict[PagedBranch, None] = {}  # oldest first
        self._shared = shared
        self._steps = method(self)
        self._paused = True  # as a method that has not started is
        self._completed: list[TreeBranch] = []

    def plant(
        self,
        tokens: Sequence[int],
        *,
        source: Sequence[int] = (),
        use_cache: bool = True,
        adapter: Lora | None = None,
    ) -> TreeBranch:
        pool, states = self._shared.pool, self._shared.states
        if states.total:
            return self._own(RecurrentBranch(pool, states, tokens, adapter, use_cache=use_cache))
        paged = PagedSource(pool, source, adapter, indexed=use_cache) if source else None
        return self._own(PagedBranch(pool, tokens, paged, adapter, use_cache=use_cache))

    def fork(self, branch: TreeBranch) -> TreeBranch:
        return self._own(cast(PagedBranch, branch).fork())

    def release(self, branch: TreeBranch) -> None:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        paged.drop_pages()

    def keep(self, branch: TreeBranch) -> Lease:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        return self._shared.leases.grant(paged)

    def spare_rows(self) -> int:
        free, branches = self._shared.free_rows, self._shared.last_branches
        return 0 if branches >= free else max(free // max(branches, len(self.branches)) - 1, 0)

    def can_guess(self) -> bool:
        states = self._shared.states
        held = states.total - states.available
        return not states.total or 2 * max(held, len(self.branches)) <= states.total

    @property
    def draft(self) -> Draft | None:
        return self._shared.draft

    def run_on_draft(self, method: Method[None]) -> None:
        self._shared.for_draft.append((self, method))

    def is_overdue(self) -> bool:
        return self._shared.clock() >= self._shared.deadline

    def pause(self) -> Steps[None]:
        if self._shared.clock() >= self._shared.deadline:
            self._paused = True
            yield

    def pages_at_most(self) -> int:
        """With all its branches in the cache. It counts their sharing of the prompt and no more."""
        common = own = 0
        for branch in self.branches:
            common = branch.prompt_pages if branch.prompt_pages > common else common
            own += branch.pages_alone() - branch.prompt_pages
        return common + own

    def context(self) -> int:
        """The tokens that its next rows attend to."""
        for branch in self.branches:
            return branch.computed
        return 0

    def lag(self) -> int:
        """The rows that it waits for."""
        return sum(branch.lag for branch in self.branches if branch.requests)

    def hand_back(self, branch: PagedBranch) -> None:
        """A branch has all its results."""
        if not (self._completed or self._paused):
            self.group.ready.append(self)
            self.group.is_new = False
        self._completed.append(branch)

    def resume(self) -> bool:
        """Run the method to its next yield. False if it has more to do before the next step."""
        try:
            if self._paused:
                self._paused = False
                next(self._steps)
            elif not self.ended:
                completed, self._completed = self._completed, []
                self._steps.send(completed)
        except StopIteration as stop:
            self._succeed(stop.value)
        except BaseException as error:  # a processor's sys.exit() too
            self.abort(error)
        return not (self._paused or self._completed)

    def abort(self, error: BaseException | None = None) -> None:
        """End with an error, or because the future was cancelled."""
        self._steps.close()
        self._end()
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)

    def _succeed(self, result: Any) -> None:
        self._end()
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(result)

    def _own(self, branch: PagedBranch) -> PagedBranch:
        self.branches[branch] = None
        return branch

    def _end(self) -> None:
        self.ended, self._paused, self._completed = True, False, []
        for branch in list(self.branches):
            self.release(branch)
