"""Branches that have outlived their request, and stay for as long as someone holds their lease."""

import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from umbel.engine.branch import PagedBranch
from umbel.protocols import Lease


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
