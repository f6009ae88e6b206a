"""No history of fork, extend, truncate, release, evict and cancel loses a page or a slot."""

from collections import Counter
from concurrent.futures import Future
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.echo_runner import EchoRunner, engine_on, fingerprint, grow, grown
from umbel.protocols import LogitsRequest

CAPACITY = 24  # tokens in the smallest pool
tokens = st.lists(st.integers(0, 1), max_size=9)  # few ids, so that prefixes collide
prompts = tokens.map(lambda ids: [0, *ids])
choices = st.integers(0, 100)


def assert_accounted_for(pool, held):
    assert held == +Counter(dict(enumerate(pool._holders)))
    assert min(pool._holders, default=0) >= 0
    untouched = range(len(pool._holders), pool.total)
    assert sorted([*held, *pool._cached, *pool._freed, *untouched]) == list(range(pool.total))
    assert pool._page_of == {digest: page for page, digest in pool._digest_of.items()}
    assert set(pool._cached) == set(pool._digest_of) - set(held)


class AnyHistory(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(6, 14),
        rows=st.sampled_from([1, 3, 8, 64]),
        encodes=st.booleans(),
        slots=st.sampled_from([0, 2, 3, 5, 40]),
        tick=st.sampled_from([0, 0.003, 1]),
    )
    def start(self, pages, rows, encodes, slots, tick):
        self.encodes = encodes  # a model has an encoder for all its sequences, or for none
        runner = EchoRunner(4, pages, rows, state_count=0 if encodes else slots)
        self.engine = engine_on(runner, count(step=tick).__next__)  # with a tick, methods pause
        self.jobs = []  # (future, its expected result)
        self.leases, self.call = [], None

    def submit(self, method, expected):
        self.jobs.append((Future(), expected))
        self.engine.add(method, self.jobs[-1][0], self.call)

    @rule(call=st.sampled_from([None, 1, 2]))
    def join_a_call(self, call):
        self.call = call

    @precondition(lambda self: not self.encodes)
    @rule(prompt=prompts, steps=st.integers(1, 13), samples=st.integers(1, 5), cache=st.booleans())
    def sample(self, prompt, steps, samples, cache):
        self.submit(grow(prompt, steps, samples, cache), grown(prompt, steps, samples))

    @precondition(lambda self: self.encodes)
    @rule(source=prompts, steps=st.integers(1, 9), samples=st.integers(1, 4), cache=st.booleans())
    def sample_from_a_source(self, source, steps, samples, cache):
        self.submit(grow([0], steps, samples, cache, source), grown([0], steps, samples))

    @rule(
        parent=choices, edits=st.lists(st.tuples(choices, prompts, choices), min_size=1, max_size=3)
    )
    def fork_truncate_extend_and_score_a_span(self, parent, edits):
        lease = self.leases[parent % len(self.leases)] if self.leases else None

        def method(tree):
            planted = {"tokens": [1] * (parent % 9), "source": [0] * self.encodes}
            branch = tree.fork(lease.branch) if lease else tree.plant(**planted)
            for cut, added, first in edits:
                kept = [*branch.tokens()][: max(branch.length - cut % 7, 0)]
                tokens = [*kept, *added][: CAPACITY - 4 * self.encodes]
                branch.truncate(len(kept))
                branch.extend(tokens[len(kept) :])
                assert list(branch.tokens()) == tokens
                positions = range(first % branch.length, branch.length)
                branch.ask([LogitsRequest(position) for position in positions])
                yield
                expected = [fingerprint(tokens[: position + 1]) for position in positions]
                assert [result.token for result in branch.results] == expected
            self.leases.append(tree.keep(branch))

        self.submit(method, None)

    @precondition(lambda self: self.leases)
    @rule(which=choices)
    def release(self, which):
        del self.leases[which % len(self.leases)]

    @precondition(lambda self: self.branches())
    @rule(which=choices)
    def evict(self, which):
        self.branches()[which % len(self.branches())].drop_pages()

    @precondition(lambda self: self.jobs)
    @rule(which=choices)
    def cancel(self, which):
        self.jobs[which % len(self.jobs)][0].cancel()

    @rule(steps=st.integers(1, 12))
    def step(self, steps):
        for _ in range(steps):
            self.engine.step()
            self.every_page_is_in_one_place()

    def branches(self):
        return [*self.engine.leases, *(b for r in self.engine.running for b in r.branches)]

    @invariant()
    def every_page_is_in_one_place(self):
        held = Counter(page for branch in self.branches() for page in branch.pages)
        sources = {b.source for b in self.branches() if b.source and b.source.is_held_by(b)}
        held.update(page for source in sources for page in source.pages)
        assert_accounted_for(self.engine.pool, held)
        if self.engine.states.total:
            slots = Counter(slot for branch in self.branches() for slot in branch.slots.values())
            assert_accounted_for(self.engine.states, slots)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(20000):  # every job ends, however small the pool
            if self.engine.busy:
                self.engine.step()
        for future, expected in self.jobs:
            assert future.cancelled() or future.result(0) == expected
        self.leases.clear()
        self.engine.step()
        assert self.engine.pool.counts.held == self.engine.states.counts.held == 0


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(
    max_examples=400, stateful_step_count=40, deadline=None, derandomize=True
)
