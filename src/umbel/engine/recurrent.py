"""A branch of a model with recurrent layers, which needs a state to go on from as well as pages.

States are in slots of a second pool. One that others hold, or that the prefix index has, never
changes. A state cannot be wound back, so a branch goes back to an earlier one and computes the lag.
"""

from collections.abc import Sequence
from typing import Self

from umbel.engine.branch import PagedBranch
from umbel.engine.pages import PagePool
from umbel.protocols import NO_SLOT, LogitsRequest, Lora

# A chat template may rewrite so many of a prompt's last tokens in the next turn.
_REWRITTEN = 8


class RecurrentBranch(PagedBranch):
    def __init__(
        self,
        pool: PagePool,
        states: PagePool,
        tokens: Sequence[int],
        adapter: Lora | None = None,
        *,
        use_cache: bool = True,
    ) -> None:
        super().__init__(pool, tokens, None, adapter, use_cache=use_cache)
        # By the number of tokens that each has seen. One is at `computed`, unless that is 0.
        self.slots: dict[int, int] = {}
        self._states = states
        self._planned: dict[int, int] = {}  # likewise, those that the planned step writes
        self._reserved = NO_SLOT  # for the state at that step's end, unless it is made in place
        self._parting = 0  # where it leaves pages of the index that no state goes with
        self._recent: dict[int, bytes] = {}  # its output's last states in the index

    def fork(self) -> Self:
        child = super().fork()
        child._recent = self._recent.copy()
        if self.computed:
            self._states.hold(child.slots.setdefault(self.computed, self.slots[self.computed]))
        return child

    def ask(self, requests: Sequence[LogitsRequest]) -> None:
        super().ask(requests)
        self._release([length for length in self.slots if length != self.computed])

    def seek(self, position: int) -> None:
        if self.computed > position:
            self._rewind(position)
        size, pages, newest = self._pool.page_size, list[int](), None
        first = self.computed // size
        for index in range(first, position // size if self._indexed else 0):
            if (page := self._pool.find(digest := self._digest(index))) is None:
                break
            pages.append(page)
            self._parting = (index + 1) * size
            if (slot := self._states.find(digest)) is not None:
                newest = len(pages), slot
        if newest:
            for index, page in enumerate(pages[: newest[0]], first):
                self._adopt(index, page)
            self._states.hold(newest[1])
            self._release(list(self.slots))
            self.computed = (first + newest[0]) * size
            self.slots[self.computed] = newest[1]

    def pages_alone(self) -> int:
        """With its two slots, as the same share of the pages."""
        return super().pages_alone() + 2 * self._pool.total // self._states.total

    def fits(self) -> bool:
        if not self._states.available:
            self._give_up_snapshots()
        return super().fits() and (self._owns_its_state() or self._states.available > 0)

    def reserve(self) -> list[tuple[int, int]]:
        if not self._owns_its_state():
            self._reserved = self._states.allocate()
        return super().reserve()

    def plan_states(self) -> tuple[int, list[int]]:
        """The slot to read, and for each planned row the one to write after it, if any."""
        read = self.slots.get(self.computed, NO_SLOT)
        self._planned = {self.stop: read if self._reserved == NO_SLOT else self._reserved}
        self._reserved = NO_SLOT
        # Guesses that turn out wrong are cut off after the first token that was asked about.
        for length in self.requests[0].position + 1, *self._worth_indexing():
            is_new = self.computed < length < self.stop and length not in self._planned
            if is_new and self._states.available:
                self._planned[length] = self._states.allocate()
        rows = range(self.computed + 1, self.stop + 1)
        return read, [self._planned.get(length, NO_SLOT) for length in rows]

    def commit(self) -> bool:
        size, first_asked = self._pool.page_size, self.requests[0].position + 1
        indexed = [length for length in self._worth_indexing() if length in self._planned]
        for length in indexed:
            digest = self._digest(length // size - 1)
            self._states.publish(self._planned[length], digest)
            if length > len(self._prompt):
                self._remember(length, digest)
        if self.slots.get(self.computed) == self._planned[self.stop]:
            del self.slots[self.computed]
        self.slots |= self._planned
        self._planned = {}
        self._release([length for length in self.slots if length not in (first_asked, self.stop)])
        is_done = super().commit()
        self.private_end = 0  # each step needs its `reserve`
        return is_done

    def _twin(self) -> Self:
        pools = self._pool, self._states
        return type(self)(*pools, self._prompt, self.adapter, use_cache=self.use_cache)

    def _worth_indexing(self) -> list[int]:
        """The page boundaries that a later prompt is likeliest to share. States are too large to
        keep one for each page."""
        size, prompt = self._pool.page_size, len(self._prompt)
        ends = [prompt - 1, prompt - 1 - _REWRITTEN, self._parting]
        ends += [self.stop] if self.stop >= prompt else []
        return sorted({end // size * size for end in ends if end >= size and self._indexed})

    def _remember(self, length: int, digest: bytes) -> None:
        """An output keeps two states in the index, since the newer may follow wrong guesses."""
        if (replaced := self._recent.get(length, digest)) != digest:
            self._states.unpublish(replaced)
        self._recent[length] = digest
        if len(self._recent) > 2:
            self._states.unpublish(self._recent.pop(min(self._recent)))

    def _give_up_snapshots(self) -> None:
        """Losing these costs less than evicting another branch, which would start from nothing."""
        self._release([length for length in self.slots if length != self.computed])
        if not self._states.available and (slot := self.slots.get(self.computed)) is not None:
            self._states.make_writable(slot)

    def _owns_its_state(self) -> bool:
        """Then a step may change it in place. It must outlast the step if guesses follow it."""
        slot = self.slots.get(self.computed)
        is_needed_later = self.computed == self.requests[0].position + 1
        return slot is not None and self._states.is_writable(slot) and not is_needed_later

    def _release(self, lengths: list[int]) -> None:
        for length in lengths:
            self._states.release(self.slots.pop(length))

    def _rewind(self, computed: int) -> None:
        for slot in {self._reserved, *self._planned.values()} - {NO_SLOT, *self.slots.values()}:
            self._states.release(slot)  # of a step that failed
        self._planned, self._reserved, self._parting = {}, NO_SLOT, 0
        self._release([length for length in self.slots if length > computed])
        super()._rewind(max(self.slots, default=0))
