"""An encoder's input, and the pages that all the branches which grow from it share."""

from array import array
from collections.abc import Sequence

from umbel.engine.pages import PagePool, digest_of


class PagedSource:
    """Each token depends on all the others, so the pages are computed, and found, all or none."""

    def __init__(self, pool: PagePool, tokens: Sequence[int], *, indexed: bool) -> None:
        self.tokens = tuple(tokens)
        self.pages = array("i")
        self.page_count = pool.pages_for(len(tokens))
        self.digest = digest_of(b"source", tokens)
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
