"""A token sequence and the pages that cache it."""

from array import array
from collections.abc import Sequence

from umbel.engine.pages import PagePool, digest_of
from umbel.engine.source import PagedSource


class PagedBranch:
    """The tokens are the truth. The pages may be dropped whenever no batch is running."""

    def __init__(
        self,
        pool: PagePool,
        tokens: Sequence[int],
        source: PagedSource | None = None,
        *,
        use_cache: bool = True,
    ) -> None:
        self._prompt = tuple(tokens)  # which forks share
        self._added: list[int] = []
        self.length = len(tokens)
        self.source = source
        self.use_cache = use_cache
        self.capacity = (pool.total - (source.page_count if source else 0)) * pool.page_size
        self.cached_tokens = 0
        self.computed = 0  # how many tokens have their keys and values in `pages`
        self.pages = array("i")  # any beyond those tokens are reserved, and not shared
        # While it is shorter than this, it grows into a page of its own and needs no `reserve`.
        self.private_end = 0
        self._pool = pool
        self._indexed = use_cache
        self._digests: list[bytes] = []  # of the prefix that each full page ends

    def fork(self) -> "PagedBranch":
        child = PagedBranch(self._pool, self._prompt, self.source, use_cache=self.use_cache)
        child.extend(self._added)
        child.computed = self.computed
        child.pages = self.pages[: self._pool.pages_for(self.computed)]
        child._indexed = self._indexed
        child._digests = self._digests.copy()
        self._pool.share_all(child.pages)
        self.private_end = 0
        if self.source and self.source.is_held_by(self):
            self.source.hold(child)
        return child

    @property
    def has_pages(self) -> bool:
        return bool(self.pages or (self.source and self.source.is_held_by(self)))

    def tokens(self, start: int = 0, stop: int | None = None) -> Sequence[int]:
        shared, stop = len(self._prompt), self.length if stop is None else stop
        if start >= shared:
            return self._added[start - shared : stop - shared]
        return self._prompt[start:stop] + tuple(self._added[: max(stop - shared, 0)])

    def extend(self, tokens: Sequence[int]) -> None:
        self._added += tokens
        self.length += len(tokens)

    def truncate(self, length: int) -> None:
        self._prompt = self._prompt[:length]
        del self._added[length - len(self._prompt) :]
        del self._digests[length // self._pool.page_size :]
        self.length = min(length, self.length)
        self._rewind(min(length, self.computed))

    def restart(self, tokens: Sequence[int]) -> None:
        self.truncate(0)
        self._prompt, self.length, self._indexed = tuple(tokens), len(tokens), False

    def drop_pages(self) -> None:
        self._rewind(0)
        if self.source:
            self.source.release(self)

    def seek(self, position: int) -> None:
        """Bring `computed` as close to `position` as the prefix index allows, and not past it."""
        if self.computed > position:
            self._rewind(position)
        while self.computed < position and (digest := self.next_digest()):
            page = self._pool.find(digest)
            if page is None:
                return
            index = self.computed // self._pool.page_size
            self._adopt(index, page)
            self.computed = min((index + 1) * self._pool.page_size, position)

    def next_digest(self) -> bytes | None:
        """The index key of the next page to compute, if the branch has the tokens to fill it."""
        index, size = self.computed // self._pool.page_size, self._pool.page_size
        if not self._indexed or (index + 1) * size > self.length:
            return None
        return self._digest(index)

    def pages_needed(self, end: int) -> int:
        """How many of the pool's available pages `reserve(end)` takes."""
        index = self.computed // self._pool.page_size
        shared = index < len(self.pages) and self._pool.holders(self.pages[index]) > 1
        source = self.source.pages_needed if self.source else 0
        return max(self._pool.pages_for(end) - len(self.pages), 0) + shared + source

    def reserve(self, end: int) -> list[tuple[int, int]]:
        """Get writable pages up to token `end`. Returns the copies to make before writing."""
        copies = []
        if self.source:
            self.source.hold(self)
        index = self.computed // self._pool.page_size
        if index < len(self.pages) and not self._pool.is_writable(page := self.pages[index]):
            # Released first, so that a pool with no other page gives this one back, unindexed.
            self._pool.release(page)
            self.pages[index] = self._pool.allocate()
            if self.pages[index] != page:
                copies.append((page, self.pages[index]))
        while len(self.pages) < self._pool.pages_for(end):
            self.pages.append(self._pool.allocate())
        return copies

    def commit(self, end: int) -> None:
        """Record that tokens up to `end` are computed, and index the pages that they filled."""
        if end >= self.private_end:
            size = self._pool.page_size
            for index in range(self.computed // size, end // size) if self._indexed else ():
                self._adopt(index, self._pool.publish(self.pages[index], self._digest(index)))
            self.private_end = self._pool.pages_for(end) * size
        self.computed = end

    def _adopt(self, index: int, page: int) -> None:
        self._pool.hold(page)
        for replaced in self.pages[index : index + 1]:
            self._pool.release(replaced)
        self.pages[index : index + 1] = array("i", [page])
        self.private_end = 0

    def _rewind(self, computed: int) -> None:
        self.computed, self.private_end = computed, 0
        if unused := self.pages[(kept := self._pool.pages_for(computed)) :]:
            self._pool.release_all(unused)
            del self.pages[kept:]

    def _digest(self, index: int) -> bytes:
        size = self._pool.page_size
        for start in range(len(self._digests) * size, (index + 1) * size, size):
            before = self._digests[-1] if start else self.source.digest if self.source else b""
            self._digests.append(digest_of(before, self.tokens(start, start + size)))
        return self._digests[index]
