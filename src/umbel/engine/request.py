"""One running decoding method, and its branches."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from umbel.engine.branch import PagedBranch
from umbel.engine.leases import Leases
from umbel.engine.pages import PagePool
from umbel.engine.source import PagedSource
from umbel.protocols import Lease, Method, TreeBranch


@dataclass(slots=True)
class Load:
    """How full the last step was. The next is likely to be the same."""

    free_rows: int
    branches: int = 1


class Request:
    """The `Tree` that a method sees. Its future stays pending, so cancellable, until the end."""

    def __init__(
        self,
        method: Method[Any],
        future: Future[Any],
        call: object,
        pool: PagePool,
        leases: Leases,
        load: Load,
    ) -> None:
        self.future = future
        self.call = call
        self.ended = False
        self.branches: dict[PagedBranch, None] = {}  # oldest first
        self._pool = pool
        self._leases = leases
        self._load = load
        self._steps = method(self)

    def plant(
        self, tokens: Sequence[int], *, source: Sequence[int] = (), use_cache: bool = True
    ) -> TreeBranch:
        paged = PagedSource(self._pool, source, indexed=use_cache) if source else None
        return self._own(PagedBranch(self._pool, tokens, paged, use_cache=use_cache))

    def fork(self, branch: TreeBranch) -> TreeBranch:
        return self._own(cast(PagedBranch, branch).fork())

    def release(self, branch: TreeBranch) -> None:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        paged.drop_pages()

    def keep(self, branch: TreeBranch) -> Lease:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        return self._leases.grant(paged)

    def spare_rows(self) -> int:
        free, branches = self._load.free_rows, self._load.branches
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
