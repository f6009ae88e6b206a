"""Calls beside one another, counted in steps. Time is a clock that the tests move."""

from concurrent.futures import Future

import pytest

from tests.support.echo_runner import EchoRunner, engine_on, grow, grown
from umbel.engine.fairness import fair_shares
from umbel.protocols import LogitsRequest

SMALL = list(range(900, 930))


def add(engine, method, call=None):
    engine.add(method, future := Future(), call)
    return future


def steps_until(engine, future):
    for count in range(1, 20000):
        engine.step()
        if future.done():
            return count
    raise AssertionError("it never ended")


def crowd(engine, calls, prompts, length, steps):
    """Futures, each with its expected result."""
    work = [
        (1 + i % calls, [1000 + i] * length) for i in range(calls * prompts)
    ]  # no two share a page
    return [(add(engine, grow(prompt, steps), call), prompt) for call, prompt in work]


def test_small_demands_are_met_and_the_rest_is_split():
    assert fair_shares(10, [9, 1, 20, 2]) == [3.5, 1, 3.5, 2]
    assert fair_shares(10, [3, 0]) == [3, 0]


@pytest.mark.parametrize("pages", [10**4, 700], ids=["roomy", "full"])
@pytest.mark.parametrize(
    ("calls", "prompts", "length"), [(2, 128, 3), (5, 100, 3), (40, 4, 3), (300, 1, 3), (9, 1, 900)]
)
def test_a_new_call_starts_at_once_beside_any_others(calls, prompts, length, pages):
    engine = engine_on(EchoRunner(page_size=16, page_count=pages, batch_rows=256))
    crowd(engine, calls, prompts, length, 10**4)
    for _ in range(10 if length > 3 or pages > 700 else 100):
        engine.step()
    if pages == 700 and length == 3:
        assert engine.pool.available < 2
    assert steps_until(engine, late := add(engine, grow(SMALL, 1))) <= 3
    assert late.result() == grown(SMALL, 1)


def test_giving_way_does_not_show_in_the_results():
    engine = engine_on(EchoRunner(page_count=60, batch_rows=32))
    futures = crowd(engine, 3, 20, 5, 20)
    while not all(future.done() for future, _ in futures):
        steps_until(engine, add(engine, grow(SMALL, 3)))
    assert [future.result() for future, _ in futures] == [grown(p, 20) for _, p in futures]
    assert engine.pool.counts.held == 0


def test_a_new_batch_gets_as_many_rows_as_the_old_ones():
    engine = engine_on(runner := EchoRunner(page_count=10**4, batch_rows=64))
    for call in 1, 2, 3:
        for index in range(50):
            add(engine, grow([call, index], 1000), call)
        for _ in range(5):
            engine.step()
    owners = [span.tokens[0] for span in runner.batches[-1].spans]
    assert [owners.count(call) for call in (1, 2, 3)] == [16, 16, 16]


def test_more_calls_than_rows_take_turns():
    engine = engine_on(runner := EchoRunner(page_count=999, batch_rows=8))
    crowd(engine, 24, 1, 1, 1000)
    for _ in range(20):
        engine.step()
    assert len({span.tokens[0] for batch in runner.batches[-3:] for span in batch.spans}) == 24


def test_small_calls_cannot_starve_a_sequence_that_needs_nearly_all_the_pages():
    engine = engine_on(EchoRunner(page_count=20, batch_rows=16))
    large = add(engine, grow([7] * 60, 15))
    for step in range(100):
        add(engine, grow([100 + step] * 9, 3))
        engine.step()
    assert large.result(0) == grown([7] * 60, 15)


@pytest.mark.parametrize(
    ("expects_others", "expected"), [(False, [60, 32, 32]), (True, [32, 16, 11, 1] + [8] * 8)]
)
def test_a_lone_calls_steps_are_short_only_if_others_are_expected(expects_others, expected):
    runner = EchoRunner(page_count=999, batch_rows=64)
    runner.limits = runner.limits._replace(heavy_context=20)  # so later rows count for more
    engine = engine_on(runner)
    engine.expects_others = expects_others
    steps_until(engine, add(engine, grow([5] * 60, 2, samples=32)))
    assert [sum(len(s.tokens) - s.start for s in b.spans) for b in runner.batches] == expected


class Timed(EchoRunner):
    """A step takes a tenth of a second."""

    now = 0.0

    def run(self, batch):
        self.now += 0.1
        return super().run(batch)

    def costly(self, samples, steps, seconds):
        """A method that takes so long for each token."""

        def method(tree):
            branches = [tree.plant([9, index]) for index in range(samples)]
            for _ in range(steps):
                for branch in branches:
                    self.now += seconds
                    branch.extend([0])
                    branch.ask([LogitsRequest(branch.length - 1)])
                    yield from tree.pause()
                left = samples
                while left:
                    left -= len((yield))

        return method


@pytest.mark.parametrize(("calls", "samples", "seconds"), [(1, 16, 0.05), (1, 1, 1), (8, 4, 0.2)])
def test_costly_methods_get_half_of_the_time_between_them(calls, samples, seconds):
    engine = engine_on(runner := Timed(page_count=10**4, batch_rows=256), lambda: runner.now)
    costly = [add(engine, runner.costly(samples, 50, seconds)) for _ in range(calls)]
    for _ in range(20):
        engine.step()
    before = runner.now
    steps_until(engine, add(engine, grow(SMALL, 299)))
    assert 1.8 < (runner.now - before) / 30 < 2.2
    for future in costly:
        steps_until(engine, future)
        assert future.result() is None


def test_a_costly_call_alone_keeps_its_batches_whole():
    engine = engine_on(runner := Timed(page_count=999, batch_rows=64), lambda: runner.now)
    steps_until(engine, add(engine, runner.costly(16, 5, seconds=1)))
    assert [len(batch.spans) for batch in runner.batches] == [16] * 5


def test_a_costly_call_does_not_wait_for_one_that_waits_for_its_pages():
    engine = engine_on(runner := Timed(page_count=20, batch_rows=64), lambda: runner.now)
    costly = add(engine, runner.costly(8, 2, seconds=1))
    for _ in range(10):
        engine.step()
    large = add(engine, grow([7] * 70, 2))
    assert steps_until(engine, costly) <= 16
    steps_until(engine, large)
    assert large.result() == grown([7] * 70, 2)


def test_a_cancelled_request_stops_in_the_middle_of_its_work():
    engine = engine_on(runner := Timed(), lambda: runner.now)
    future = add(engine, runner.costly(16, 5, seconds=1))
    engine.step()
    future.cancel()
    engine.step()
    assert (runner.now, engine.busy) == (2, False)
