"""One running decoding method: its branches and its open questions."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, cast

from umbel.engine.branch import PagedBranch
from umbel.engine.leases import Leases
from umbel.engine.pages import PagePool
from umbel.engine.source import PagedSource
from umbel.errors import CapacityError
from umbel.protocols import Answer, Branch, Lease, Method, Query, Reading


@dataclass(slots=True)
class Question:
    branch: PagedBranch
    queries: Sequence[Query]
    readings: list[Reading] = field(default_factory=list)
    rows_run: int = 0
    encoded: bool = False  # its source was read for it

    @property
    def position(self) -> int:
        """Of the next query to answer."""
        return self.queries[len(self.readings)].position

    @property
    def end(self) -> int:
        """How many of the branch's tokens the whole question needs."""
        return self.queries[-1].position + 1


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
        self.branches: dict[PagedBranch, Question | None] = {}  # oldest first
        self._pool = pool
        self._leases = leases
        self._load = load
        self._steps = method(self)

    def plant(
        self, tokens: Sequence[int], *, source: Sequence[int] = (), use_cache: bool = True
    ) -> Branch:
        paged = PagedSource(self._pool, source, indexed=use_cache) if source else None
        return self._own(PagedBranch(self._pool, tokens, paged, use_cache=use_cache))

    def fork(self, branch: Branch) -> Branch:
        return self._own(cast(PagedBranch, branch).fork())

    def release(self, branch: Branch) -> None:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        paged.drop_pages()

    def keep(self, branch: Branch) -> Lease:
        paged = cast(PagedBranch, branch)
        del self.branches[paged]
        return self._leases.grant(paged)

    def ask(self, branch: Branch, queries: Sequence[Query]) -> None:
        question = Question(cast(PagedBranch, branch), queries)
        if (excess := question.end - self.capacity(branch)) > 0:
            capacity = self._pool.total * self._pool.page_size
            raise CapacityError(
                f"A sequence of {capacity + excess} tokens does not fit in the KV cache, which "
                f"holds {capacity}. Raise cache_memory, or use a shorter prompt or a lower "
                "max_tokens."
            )
        question.branch.seek(question.position)
        self.branches[question.branch] = question

    def capacity(self, branch: Branch) -> int:
        source = cast(PagedBranch, branch).source
        return (self._pool.total - (source.page_count if source else 0)) * self._pool.page_size

    def spare_rows(self, branch: Branch) -> int:
        if not cast(PagedBranch, branch).use_cache:
            return 0
        return max(self._load.free_rows // max(self._load.branches, len(self.branches)) - 1, 0)

    def close_question(self, question: Question) -> Answer:
        branch = question.branch
        self.branches[branch] = None
        if not branch.use_cache:
            branch.seek(0)
        if branch.source:
            cached = 0 if question.encoded else len(branch.source.view.tokens)
        else:
            cached = max(question.end - question.rows_run, 0)
        return Answer(branch, question.readings, cached)

    def resume(self, answers: list[Answer] | None) -> None:
        """Run the method to its next yield; None starts it. What it raises ends this request."""
        try:
            next(self._steps) if answers is None else self._steps.send(answers)
            if not any(self.branches.values()):
                raise RuntimeError("a decoding method yielded with no question open")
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
