"""A token sequence, the pages that cache it, and the logits that are asked of it."""

from array import array
from collections.abc import Sequence
from typing import Self

from umbel.engine.pages import PagePool, digest_of
from umbel.errors import CapacityError
from umbel.protocols import LogitsRequest, LogitsResult, Lora


class PagedSource:
    """An encoder's input. Each token depends on all the others, so its pages are all or none."""

    def __init__(
        self, pool: PagePool, tokens: Sequence[int], adapter: Lora | None = None, *, indexed: bool
    ) -> None:
        self.tokens, self.adapter = tuple(tokens), adapter
        self.pages = array("i")
        self.page_count = pool.pages_for(len(tokens))
        self.digest = digest_of(_salt(adapter) + b"source", tokens)
        self.encoded = False
        self._pool = pool
        self._users: set[object] = set()
        numbers = range(self.page_count) if indexed else ()
        self._page_digests = [digest_of(self.digest + b"page", [number]) for number in numbers]

    @property
    def pages_needed(self) -> int:
        return 0 if self._users else self.page_count

    @property
    def rows_needed(self) -> int:
        """What the encoder would have to read."""
        return 0 if self.encoded or self._cached() else len(self.tokens)

    def is_held_by(self, user: object) -> bool:
        return user in self._users

    def hold(self, user: object) -> None:
        if not self._users:
            if cached := self._cached():
                self._adopt(cached)
            else:
                self.pages = array("i", [self._pool.allocate() for _ in range(self.page_count)])
        self._users.add(user)

    def release(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self._adopt([])

    def commit(self) -> None:
        """Record that the encoder has run."""
        pairs = zip(self.pages, self._page_digests, strict=False)
        self._adopt([self._pool.publish(*pair) for pair in pairs] or self.pages)

    def _cached(self) -> list[int]:
        pages = [page for d in self._page_digests if (page := self._pool.find(d)) is not None]
        return pages if len(pages) == self.page_count else []

    def _adopt(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._pool.hold(page)
        for page in self.pages:
            self._pool.release(page)
        self.pages, self.encoded = array("i", pages), bool(pages)


class PagedBranch:
    """The tokens are the truth. The pages may be dropped whenever no batch is running."""

    def __init__(
        self,
        pool: PagePool,
        tokens: Sequence[int],
        source: PagedSource | None = None,
        adapter: Lora | None = None,
        *,
        use_cache: bool = True,
    ) -> None:
        self._prompt = tuple(tokens)  # which forks share
        self._added: list[int] = []
        self.length = len(tokens)
        self.source, self.adapter = source, adapter
        self.use_cache = use_cache
        self.capacity = (pool.total - (source.page_count if source else 0)) * pool.page_size
        self.requests: Sequence[LogitsRequest] = ()  # until all have their results
        self.results: list[LogitsResult] = []
        self.position = 0  # of the first request that has no result
        self.end = 0  # how many tokens the requests need
        self.stop = 0  # how many will be computed once the planned step has run
        self.spent = 0  # tokens that were computed for the requests: of the source, if any
        self.computed = 0  # how many tokens have their keys and values in `pages`
        self.pages = array("i")  # any beyond those tokens are reserved, and not shared
        # While it is shorter than this, it grows into a page of its own and needs no `reserve`.
        # Whatever shares or drops pages must set it to 0.
        self.private_end = 0
        self._pool = pool
        self._indexed = use_cache
        self._digests: list[bytes] = []  # of the prefix that each full page ends

    def fork(self) -> Self:
        child = self._twin()
        child.extend(self._added)
        child.computed, child._indexed = self.computed, self._indexed
        child.pages = self.pages[: self._pool.pages_for(self.computed)]
        child._digests = self._digests.copy()
        self._pool.share_all(child.pages)
        self.private_end = 0
        if self.source and self.source.is_held_by(self):
            self.source.hold(child)
        return child

    @property
    def has_pages(self) -> bool:
        return bool(self.pages or (self.source and self.source.is_held_by(self)))

    @property
    def cached_tokens(self) -> int:
        return max((len(self.source.tokens) if self.source else self.end) - self.spent, 0)

    @property
    def lag(self) -> int:
        return self.end - self.computed

    def ask(self, requests: Sequence[LogitsRequest]) -> None:
        self.position, self.end = requests[0].position, requests[-1].position + 1
        if (excess := self.end - self.capacity) > 0:
            total = self._pool.total * self._pool.page_size
            raise CapacityError(
                f"A sequence of {total + excess} tokens does not fit in the KV cache, which holds "
                f"{total}. Raise cache_memory, or use a shorter prompt or a lower max_tokens."
            )
        self.requests, self.results, self.spent = requests, [], 0
        if self.computed != self.position:
            self.seek(self.position)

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

    def drop_last_page(self) -> None:
        """With its first page, the source's go too."""
        if len(self.pages) <= 1:
            return self.drop_pages()
        return self._rewind(min((len(self.pages) - 1) * self._pool.page_size, self.computed))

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

    @property
    def prompt_pages(self) -> int:
        """Those that it has in common with its forks, even after all have lost their pages."""
        full = len(self._prompt) // self._pool.page_size if self._indexed else 0
        return full + (self.source.page_count if self.source else 0)

    def pages_alone(self) -> int:
        """How many it takes in an empty pool."""
        return self._pool.pages_for(self.length) + (self.source.page_count if self.source else 0)

    def fits(self) -> bool:
        """Whether the pool has what `reserve` takes."""
        index = self.computed // self._pool.page_size
        shared = index < len(self.pages) and self._pool.holders(self.pages[index]) > 1
        source = self.source.pages_needed if self.source else 0
        more = max(self._pool.pages_for(self.end) - len(self.pages), 0)
        return more + shared + source <= self._pool.available

    def reserve(self) -> list[tuple[int, int]]:
        """Get writable pages for all that is asked. Returns the copies to make before writing."""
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
        while len(self.pages) < self._pool.pages_for(self.end):
            self.pages.append(self._pool.allocate())
        return copies

    def commit(self) -> bool:
        """Record that the step has run, and index the pages that it filled. True if all is done."""
        stop = self.stop
        if stop >= self.private_end:
            size = self._pool.page_size
            for index in range(self.computed // size, stop // size) if self._indexed else ():
                self._adopt(index, self._pool.publish(self.pages[index], self._digest(index)))
            self.private_end = self._pool.pages_for(stop) * size
        self.spent += 0 if self.source else stop - self.computed
        self.computed = stop
        if stop < self.end:
            self.position = self.requests[len(self.results)].position
            return False
        self.requests = ()
        if not self.use_cache:
            self._rewind(0)
        return True

    def _twin(self) -> Self:
        """A new branch with the same prompt."""
        origin = self._prompt, self.source, self.adapter
        return type(self)(self._pool, *origin, use_cache=self.use_cache)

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
            before = self._digests[-1] if start else self._root_digest()
            self._digests.append(digest_of(before, self.tokens(start, start + size)))
        return self._digests[index]

    def _root_digest(self) -> bytes:
        """Of all but the tokens that its keys and values depend on."""
        return self.source.digest if self.source else _salt(self.adapter)


def _salt(adapter: Lora | None) -> bytes:
    return adapter.salt if adapter else b""
