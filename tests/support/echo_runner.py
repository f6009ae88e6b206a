"""A runner with no model, which checks the engine's use of pages on every batch."""

import zlib

import numpy as np

from tests.support.batches import Seen
from umbel.engine.engine import Engine
from umbel.protocols import NO_SLOT, Limits, LogitsRequest, SamplerOutput


def fingerprint(tokens):
    """The runner's next "token": it depends on every token before."""
    return zlib.crc32(repr(tuple(tokens)).encode()) % 5


def _seen(source, tokens):
    return (source.tokens, tokens) if source else tokens


class EchoRunner:
    """A slot holds the whole prefix that wrote it, as real keys and values depend on that."""

    def __init__(self, page_size=4, page_count=64, batch_rows=16, state_count=0):
        self.limits = Limits(page_size, page_count, batch_rows, state_count=state_count)
        self.states = {NO_SLOT: ()}  # each is the prefix that it has seen
        self.slots = np.full((page_count, page_size), None)
        self.batches = []

    @property
    def rows_run(self):
        return sum(len(s.tokens) - s.start for batch in self.batches for s in batch.spans)

    def run(self, batch):
        size, slots, batch = self.limits.page_size, batch.states, Seen.of(batch)
        for source, target in batch.copies:
            self.slots[target] = self.slots[source]
        for tokens, pages in batch.encode:
            for position in range(len(tokens)):
                self.slots[pages[position // size], position % size] = (position, tokens)
        rows = []
        for tokens, start, pages, source in batch.spans:
            assert start < len(tokens)
            for position in range(start, len(tokens)):
                rows.append(tokens[: position + 1])
                self.slots[pages[position // size], position % size] = _seen(source, rows[-1])
        for tokens, _, pages, source in batch.spans:
            for position in range(len(tokens)):
                held = self.slots[pages[position // size], position % size]
                assert held == _seen(source, tokens[: position + 1])
            for position in range(len(source.tokens) if source else 0):
                held = self.slots[source.pages[position // size], position % size]
                assert held == (position, source.tokens)
        assert 0 < len(rows) <= self.limits.batch_rows
        if self.limits.state_count:
            self._scan(batch.spans, rows, slots)
        self.batches.append(batch)
        self._selected = [rows[row] for row in batch.logit_rows]
        return self

    def _scan(self, spans, rows, slots):
        """Kernels take sequences in any order, so only its one reader may write over a state."""
        reads, writes = slots.reads.tolist(), slots.writes.tolist()
        assert [self.states[slot] for slot in reads] == [s.tokens[: s.start] for s in spans]
        saved = [(row, slot) for row, slot in enumerate(writes) if slot != NO_SLOT]
        assert len({slot for _, slot in saved}) == len(saved)
        last_rows = np.cumsum([len(span.tokens) - span.start for span in spans]) - 1
        for row, slot in saved:
            assert 0 <= slot < self.limits.state_count
            assert last_rows[slots.reads == slot].tolist() in ([], [row])
            self.states[slot] = rows[row]

    def sample(self, batch):
        tokens, nothing = (
            [fingerprint(self._selected[row]) for row in batch.rows],
            [()] * len(batch.rows),
        )
        return SamplerOutput(tokens, *[nothing] * 5)


def engine_on(runner, clock=lambda: 0.0):
    """Time stands still unless a test moves it, so that steps do not depend on the machine."""
    engine = Engine(runner)
    engine.shared.clock = clock
    return engine


def grow(prompt, steps, samples=1, use_cache=True, source=()):
    """A method: sample i adds the token i, and then `steps` of the runner's own."""

    def method(tree):
        root = tree.plant(prompt, source=source, use_cache=use_cache)
        root.ask([LogitsRequest(len(prompt) - 1)])
        yield
        branches = [tree.fork(root) for _ in range(samples)]
        tree.release(root)
        for index, branch in enumerate(branches):
            branch.extend([index])
            branch.ask([LogitsRequest(len(prompt))])
        left = samples
        while left:
            for branch in (yield):
                branch.extend([branch.results[0].token])
                if branch.length == len(prompt) + 1 + steps:
                    tree.release(branch)
                    left -= 1
                else:
                    branch.ask([LogitsRequest(branch.length - 1)])
                yield from tree.pause()
        return [list(branch.tokens()) for branch in branches]

    return method


def grown(prompt, steps, samples=1):
    """What `grow` should return."""
    sequences = [[*prompt, index] for index in range(samples)]
    for tokens in sequences:
        for _ in range(steps):
            tokens.append(fingerprint(tokens))
    return sequences
