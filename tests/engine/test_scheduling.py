"""What the scheduler promises, counted in rows and steps."""

import tracemalloc
from concurrent.futures import Future

import pytest

from tests.support.echo_runner import EchoRunner, engine_on, grow, grown
from umbel import CapacityError


def start(engine, *methods):
    futures = [Future() for _ in methods]
    for method, future in zip(methods, futures, strict=True):
        engine.add(method, future)
    return futures


def finish(engine, *methods):
    futures = start(engine, *methods)
    while engine.busy:
        engine.step()
    assert engine.pool.counts.held == 0
    return futures


def prompt(length, first=100):
    return list(range(first, first + length))


def test_samples_share_one_prefill_and_its_pages():
    engine = engine_on(runner := EchoRunner(batch_rows=64))
    finish(engine, grow(prompt(41), steps=3, samples=8))
    assert [len(batch.spans) for batch in runner.batches] == [1, 8, 8, 8]
    assert runner.rows_run == 41 + 8 * 3
    assert len(runner.batches[1].copies) == 7  # the last holder of the open page keeps it
    assert len({span.pages[:10] for span in runner.batches[-1].spans}) == 1


def test_a_prefix_that_a_batch_shares_is_computed_once():
    engine = engine_on(runner := EchoRunner(batch_rows=64))
    finish(engine, *(grow([*prompt(20), i], steps=1) for i in range(5)))
    assert runner.rows_run == 20 + 5 * 2


def test_a_full_cache_hit_computes_one_row():
    engine = engine_on(runner := EchoRunner())
    finish(engine, grow(prompt(16), 1))
    before = runner.rows_run
    finish(engine, grow(prompt(16), 1))
    assert runner.rows_run - before == 1 + 1


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    engine = engine_on(runner := EchoRunner(page_count=7))
    cost = []
    for first in (100, 200, 100, 300, 100, 200):
        before = runner.rows_run
        finish(engine, grow(prompt(13 if first < 300 else 5, first), 1))
        cost.append(runner.rows_run - before - 1)
    assert cost == [13, 13, 1, 5, 1, 5]


@pytest.mark.parametrize("long_first", [False, True])
def test_a_long_prompt_does_not_stall_a_stream(long_first):
    engine = engine_on(EchoRunner(page_count=200))
    methods = [grow(prompt(3), steps=10), grow(prompt(500, 200), steps=1)]
    futures = start(engine, *methods[:: -1 if long_first else 1])
    for _ in range(11):
        engine.step()
    assert [future.done() for future in futures] == [not long_first, long_first]


def test_a_wide_request_does_not_stall_a_long_prompt():
    engine = engine_on(EchoRunner(page_count=999))
    _, late = start(engine, grow(prompt(3), 99, samples=16), grow(prompt(40, 200), 1))
    for _ in range(40 // 4 + 1):  # beside others, a call has a quarter of a step
        engine.step()
    assert late.done()


def test_requests_that_wait_for_pages_leave_their_rows_to_the_others():
    engine = engine_on(runner := EchoRunner(page_count=9))
    for i in range(8):
        engine.add(grow(prompt(32, 100 * i), 1), Future(), call="batch")
    engine.step()
    assert runner.rows_run == 16


def test_a_wide_request_does_not_stall_a_stream():
    engine = engine_on(EchoRunner(page_count=999))
    wide, narrow = start(engine, grow(prompt(3), 10, samples=100), grow(prompt(3, 200), 10))
    for _ in range(11):
        engine.step()
    assert narrow.done()
    assert not wide.done()


def test_the_newest_gives_way_and_resumes_with_one_prefill():
    engine = engine_on(runner := EchoRunner(page_count=14, batch_rows=64))
    old, new = finish(engine, grow(prompt(8), 48), grow(prompt(16, 200), 30, samples=2))
    assert old.result() == grown(prompt(8), 48)
    assert new.result() == grown(prompt(16, 200), 30, 2)
    spans = [span for batch in runner.batches for span in batch.spans]
    assert sum(len(s.tokens) - s.start for s in spans if s.tokens[0] == 100) == 8 + 48
    assert sum(span.start == 0 for span in spans if span.tokens[0] == 200) == 2


def test_a_request_too_wide_for_the_pool_runs_in_waves_without_thrashing():
    engine = engine_on(runner := EchoRunner(page_count=12, batch_rows=64))
    (future,) = finish(engine, grow(prompt(16), 15, samples=20))
    assert future.result() == grown(prompt(16), 15, 20)
    assert runner.rows_run < 1.5 * (16 + 20 * 15)


def test_only_a_sequence_that_cannot_fit_alone_fails():
    engine = engine_on(EchoRunner(page_count=5))
    fits, long, growing = finish(
        engine, *(grow(prompt(p), s) for p, s in [(9, 11), (21, 1), (9, 12)])
    )
    assert fits.result() == grown(prompt(9), 11)
    for future in long, growing:
        with pytest.raises(CapacityError, match=r"21 tokens.*20.*cache_memory"):
            future.result()


def test_a_cancelled_request_runs_no_further_step():
    engine = engine_on(runner := EchoRunner())
    future, never_started = start(engine, grow(prompt(5), 99, samples=3), grow(prompt(5), 9))
    never_started.cancel()
    engine.step()
    engine.step()
    future.cancel()
    finish(engine)
    assert runner.rows_run == 5 + 3


def test_a_failing_method_harms_only_its_own_request():
    def failing(tree):
        yield from grow(prompt(9), 2)(tree)
        tree.plant([1])
        raise KeyError("mine")

    bad, good = finish(engine_on(EchoRunner()), failing, grow(prompt(9), 9))
    assert isinstance(bad.exception(), KeyError)
    assert good.result() == grown(prompt(9), 9)


def test_the_engine_outlives_a_failing_batch(monkeypatch):
    engine = engine_on(runner := EchoRunner())
    with monkeypatch.context() as patch:
        patch.setattr(runner, "run", lambda _: 1 / 0)
        assert isinstance(finish(engine, grow(prompt(9), 2))[0].exception(), ZeroDivisionError)
    assert finish(engine, grow(prompt(9), 2))[0].result() == grown(prompt(9), 2)


def test_more_requests_than_rows_all_finish():
    futures = finish(engine_on(EchoRunner(batch_rows=4)), *(grow([i], 3) for i in range(30)))
    assert [future.result() for future in futures] == [grown([i], 3) for i in range(30)]


def test_forks_share_the_prompts_tokens():
    def method(tree):
        root, before = tree.plant(prompt(100_000)), tracemalloc.get_traced_memory()[0]
        for index in range(100):
            tree.fork(root).extend([index])
        return tracemalloc.get_traced_memory()[0] - before
        yield

    tracemalloc.start()
    try:
        (future,) = finish(engine_on(EchoRunner()), method)
    finally:
        tracemalloc.stop()
    assert future.result() < 8 * 100_000  # less than one more copy


def test_a_new_runner_carries_on_with_nothing_from_the_old_ones_cache():
    engine, new = engine_on(EchoRunner()), EchoRunner()
    (future,) = start(engine, grow(prompt(9), 12, samples=3))
    for _ in range(5):
        engine.step()
    engine.swap_runner(lambda: new)
    finish(engine)
    assert future.result() == grown(prompt(9), 12, 3)
    assert new.batches[0].spans[0].start == 0


def test_a_method_that_asks_for_nothing_fails_and_the_engine_lives_on():
    def idle(tree):
        yield

    bad, good = finish(engine_on(EchoRunner()), idle, grow(prompt(9), 9))
    assert "without asking" in str(bad.exception())
    assert good.result() == grown(prompt(9), 9)


@pytest.mark.parametrize(("prompts", "samples"), [(9, 1), (1, 9)])
@pytest.mark.parametrize("slots", [2, 5])
def test_sequences_wait_for_a_state_and_compute_nothing_twice(slots, prompts, samples):
    engine = engine_on(runner := EchoRunner(page_count=200, state_count=slots))
    finish(engine, *(grow(prompt(10, first=20 * i), 15, samples) for i in range(prompts)))
    assert runner.rows_run == prompts * (10 + 15 * samples)
