"""Streams, asyncio, cancellation, and the life of a model."""

import asyncio
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import umbel
from tests.support import tiny
from tests.support.spy import Spy

OPTIONS = {"n": 3, "seed": 2, "max_tokens": 25, "top_logprobs": 2, "stop": "e", "temperature": 2}
LONG = {"n": 4, "max_tokens": 300, "ignore_eos": True}


def assert_events_add_up(events, generations):
    for prompt, generation in enumerate(generations):
        for index, completion in enumerate(generation.completions):
            own = [e for e in events if (e.prompt_index, e.index) == (prompt, index)]
            assert "".join(event.text for event in own) == completion.text
            for name in "tokens", "logprobs", "top_logprobs":
                assert [x for event in own for x in getattr(event, name)] == getattr(
                    completion, name
                )
            reasons = [event.finish_reason for event in own]
            assert reasons == [None] * (len(own) - 1) + [completion.finish_reason]


@pytest.mark.parametrize("changes", [{}, {"max_tokens": 0}, {"eos_token_id": range(40)}])
def test_events_add_up_to_the_result(lm, changes):
    expected = lm.generate(["Once", "upon"], **OPTIONS | changes)
    stream = lm.stream(["Once", "upon"], **OPTIONS | changes)
    assert_events_add_up(list(stream), expected)
    assert stream.result() == expected
    assert list(stream) == []


def test_the_asyncio_forms_agree_and_share_batches(lm):
    expected = lm.generate("Once", **OPTIONS)

    async def collect():
        async with lm.astream("Once", **OPTIONS) as stream:
            return [event async for event in stream], await stream.result()

    async def main():
        return await asyncio.gather(collect(), *(lm.agenerate("Once", **OPTIONS) for _ in range(5)))

    (events, result), *results = asyncio.run(main())
    assert [result, *results] == [expected] * 6
    assert_events_add_up(events, [expected])


def test_requests_join_a_running_batch_and_bad_ones_leave_it_unharmed(lm):
    expected = lm.generate("Once", max_tokens=20, seed=0)
    spy = Spy(lm, pause_after=2)
    running = lm.stream("Once", max_tokens=20, seed=0)
    assert spy.paused.wait(60)
    late = lm.stream("upon a time", max_tokens=5)
    doomed = lm.stream("a", never_end=True, eos_token_id=range(tiny.VOCAB))
    for prompt, options in ("a", {"top_k": 2.5}), ([-1], {}):
        with pytest.raises(umbel.OptionError):
            lm.stream(prompt, **options)
    spy.resume.set()
    with pytest.raises(umbel.OptionError, match="banned"):
        list(doomed)
    assert len(late.result().completions[0].tokens) == 5
    assert running.result() == expected
    assert len(spy.batches) == 20


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_a_stream_stops_it_within_a_step(lm, how):
    spy = Spy(lm, pause_after=3)
    stream = lm.stream("Once", **LONG)
    next(stream)
    assert spy.paused.wait(60)
    if how == "close":
        stream.close()
        with pytest.raises(umbel.UmbelError, match="closed"):
            stream.result()
    del stream
    assert spy.settled_pages().held == 0
    assert len(spy.batches) == 4


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_a_task_stops_its_work(lm, streamed):
    spy = Spy(lm, pause_after=3)

    async def main():
        call = lm.astream("Once", **LONG).result() if streamed else lm.agenerate("Once", **LONG)
        task = asyncio.create_task(call)
        assert await asyncio.to_thread(spy.paused.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert spy.settled_pages().held == 0
    assert len(spy.batches) == 4


def test_two_readers_of_one_stream_both_end(lm):
    stream, options = lm.stream("Once", **LONG), {"max_tokens": 3, "ignore_eos": True}
    with ThreadPoolExecutor(2) as pool:
        a, b = pool.map(lambda _: stream.result(), range(2), timeout=60)
    assert a is b

    async def read(events):
        return [token async for event in events for token in event.tokens]

    async def main():
        shared = lm.astream("Once", **options)
        return await asyncio.wait_for(asyncio.gather(read(shared), read(shared)), 60)

    assert sum(map(len, asyncio.run(main()))) == 3


def test_closing_frees_the_model_even_while_an_error_is_held(lm):
    runner = weakref.ref(lm._thread.engine.runner)
    with pytest.raises(umbel.OptionError) as held:
        lm.generate("a", never_end=True, eos_token_id=range(tiny.VOCAB))
    lm.close()
    assert held.value
    assert runner() is None


def test_errors_reach_asyncio_callers(lm):
    for call in lm.agenerate, lambda *a, **k: lm.astream(*a, **k).result():
        with pytest.raises(umbel.OptionError, match="top_k"):
            asyncio.run(call("a", top_k=2.5))
        with pytest.raises(umbel.OptionError, match="banned"):
            asyncio.run(call("a", never_end=True, eos_token_id=range(tiny.VOCAB)))


def test_closing_the_model_fails_what_is_left(lm):
    spy = Spy(lm, pause_after=1)
    stream = lm.stream("Once", **LONG)
    assert spy.paused.wait(60)
    lm._thread.stop()
    spy.resume.set()
    lm.close()
    for call in stream.result, lambda: lm.generate("a"):
        with pytest.raises(umbel.UmbelError, match="model is closed"):
            call()


def test_a_model_lives_as_long_as_its_streams_and_no_longer(llama_folder):
    lm = umbel.load(llama_folder)
    thread, stream = lm._thread._thread, lm.stream("Once", **LONG)
    del lm
    gc.collect()
    assert len(stream.result().completions[3].tokens) == 300
    del stream
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    "script",
    [
        "s = lm.stream('a', n=500, max_tokens=300, ignore_eos=True); next(s); b = lm.prefill('a')",
        "import os\n"
        "if os.fork() == 0:\n"
        "    try: lm.generate('a')\n"
        "    except umbel.UmbelError as error: sys.exit('fork' not in str(error))\n"
        "    sys.exit(3)\n"
        "assert os.wait()[1] == 0 and lm.generate('a').completions",
        "lm.generate('a'); assert not {'torch', 'jinja2', 'asyncio', 'rich'} & set(sys.modules)",
    ],
    ids=["exit with a stream open", "fork", "lazy imports"],
)
def test_a_process_ends_cleanly(llama_folder, script):
    program = f"import sys, umbel\nlm = umbel.load(sys.argv[1])\n{script}"
    command = [sys.executable, "-Wignore", "-c", program, llama_folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
