"""A pool of KV pages, or of slots for states, and its prefix index. Only numbers live here."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from umbel.protocols import IntArray


def digest_of(before: bytes, tokens: Sequence[int]) -> bytes:
    """The index key of `tokens`, where they follow what has the key `before`."""
    return blake2b(before + array("q", tokens).tobytes(), digest_size=32).digest()


class PageCounts(NamedTuple):
    free: int
    cached: int  # held by no branch, but still in the prefix index
    held: int


class PagePool:
    def __init__(self, page_size: int, total: int) -> None:
        self.page_size = page_size
        self.total = total
        self._holders = array("i")  # of each page that has been used so far
        self._freed: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def counts(self) -> PageCounts:
        free, cached = self.total - len(self._holders) + len(self._freed), len(self._cached)
        return PageCounts(free, cached, self.total - free - cached)

    @property
    def available(self) -> int:
        return self.total - len(self._holders) + len(self._freed) + len(self._cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def is_writable(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self._digest_of

    def allocate(self) -> int:
        """A page with one holder. One must be `available`."""
        if self._freed:  # before an untouched one, which takes no memory yet
            page = self._freed.pop()
        elif len(self._holders) < self.total:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._cached.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._retire(page)

    def share_all(self, pages: IntArray) -> None:
        """`hold` for pages that are held already, in a time that hardly grows with their number."""
        np.asarray(self._holders)[np.array(pages)] += 1

    def release_all(self, pages: IntArray) -> None:
        """The last page first, so that the cache evicts a sequence from its end."""
        holders, ids = np.asarray(self._holders), np.array(pages[::-1], np.intp)
        holders[ids] = left = holders[ids] - 1
        for page in ids[left == 0].tolist():
            self._retire(page)

    def clear_index(self) -> None:
        self._freed += self._cached
        self._cached.clear()
        self._page_of.clear()
        self._digest_of.clear()

    def find(self, digest: bytes) -> int | None:
        """The page that ends the prefix with this digest."""
        return self._page_of.get(digest)

    def publish(self, page: int, digest: bytes) -> int:
        """Index a full page. Returns it, or the equal page that was there first."""
        indexed = self._page_of.setdefault(digest, page)
        self._digest_of[indexed] = digest
        return indexed

    def unpublish(self, digest: bytes) -> None:
        if (page := self._page_of.pop(digest, None)) is not None:
            del self._digest_of[page]
            if page in self._cached:
                del self._cached[page]
                self._freed.append(page)

    def make_writable(self, page: int) -> None:
        """Take a page out of the index, unless it has several holders."""
        if self._holders[page] == 1 and page in self._digest_of:
            self.unpublish(self._digest_of[page])

    def _retire(self, page: int) -> None:
        if page in self._digest_of:
            self._cached[page] = None
        else:
            self._freed.append(page)
