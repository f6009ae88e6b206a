"""One running decoding method: its branches and the logits that it waits for."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from umbel.engine.branch import PagedBranch
from umbel.engine.leases import Leases
from umbel.engine.pages import PagePool
from umbel.engine.source import PagedSource
from umbel.errors import CapacityError
from umbel.protocols import Completed, Lease, LogitsRequest, LogitsResult, Method, TreeBranch


class Pending:
    """What a method has asked about one branch, and how far the engine has come with it."""

    __slots__ = "computed", "end", "owner", "position", "requests", "results", "stop"

    def __init__(self, owner: "Request", requests: Sequence[LogitsRequest]) -> None:
        self.owner = owner
        self.requests = requests
        self.results: list[LogitsResult] = []
        self.position = requests[0].position  # of the first request that has no result
        self.end = requests[-1].position + 1  # how many of the branch's tokens they all need
        self.stop = 0  # how many of those it will have after the step that is being planned
        self.computed = 0  # how many tokens were computed for it: of its source, if it has one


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
        self.branches: dict[PagedBranch, Pending | None] = {}  # oldest first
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

    def ask(self, branch: TreeBranch, requests: Sequence[LogitsRequest]) -> None:
        assert isinstance(branch, PagedBranch)
        pending = Pending(self, requests)
        if (excess := pending.end - branch.capacity) > 0:
            capacity = self._pool.total * self._pool.page_size
            raise CapacityError(
                f"A sequence of {capacity + excess} tokens does not fit in the KV cache, which "
                f"holds {capacity}. Raise cache_memory, or use a shorter prompt or a lower "
                "max_tokens."
            )
        if branch.computed != pending.position:
            branch.seek(pending.position)
        self.branches[branch] = pending

    def spare_rows(self) -> int:
        free, branches = self._load.free_rows, self._load.branches
        return 0 if branches >= free else max(free // max(branches, len(self.branches)) - 1, 0)

    def resume(self, completed: Completed | None) -> None:
        """Run the method to its next yield; None starts it. What it raises ends this request."""
        try:
            next(self._steps) if completed is None else self._steps.send(completed)
            if not any(self.branches.values()):
                raise RuntimeError("a decoding method yielded without asking for logits")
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
