"""Who owns a branch: a running decoding method, or a lease that has outlived one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, cast

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.pages import PagePool
from umbel.protocols import Lease, Method, TreeBranch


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
    leases: Leases
    free_rows: int  # as in `Limits`
    last_branches: int = 1  # in the last step; the next is likely to have as many


class Request:
    """The `Tree` that a method sees. Its future stays pending, so cancellable, until the end."""

    def __init__(
        self, method: Method[Any], future: Future[Any], call: object, shared: Shared
    ) -> None:
        self.future = future
        self.call = call
        self.ended = False
        self.branches: dict[PagedBranch, None] = {}  # oldest first
        self._shared = shared
        self._steps = method(self)

    def plant(
        self, tokens: Sequence[int], *, source: Sequence[int] = (), use_cache: bool = True
    ) -> TreeBranch:
        paged = PagedSource(self._shared.pool, source, indexed=use_cache) if source else None
        return self._own(PagedBranch(self._shared.pool, tokens, paged, use_cache=use_cache))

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

    def resume(self, completed: Sequence[TreeBranch] | None) -> None:
        """Run the method to its next yield; None starts it. What it raises ends this request."""
        try:
            next(self._steps) if completed is None else self._steps.send(completed)
        except StopIteration as stop:
            self._succeed(stop.value)
        except BaseException as error:  # a processor's sys.exit() too
            self.abort(error)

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
        self.ended = True
        for branch in list(self.branches):
            self.release(branch)
