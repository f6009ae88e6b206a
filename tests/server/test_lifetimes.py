"""Requests beside one another, clients that leave or stall, and the server's end."""

import gc
import http.client
import signal
import socket
import threading

import pytest

import umbel
from benchmarks import load
from tests.server.serving import ENDLESS, TEXT, Reply, in_process, in_thread, until
from tests.support import tiny
from tests.support.spy import Spy
from umbel.decoding.continuation import Continuation
from umbel.decoding.grammars import ConstraintCompiler

QUICK = {"prompt": "Once", "max_tokens": 20, "seed": 0, "ignore_eos": True, "speculate": 0}


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"width": 4}], ids=str)
def test_a_client_that_leaves_stops_its_work_within_a_step(lm, extra):
    spy = Spy(lm, pause_after=3)
    with in_thread(lm) as site:
        connection = site.send(TEXT, ENDLESS | {"n": 4} | extra)
        assert spy.paused.wait(60)
        assert site.metric("umbel_cache_pages", state="held") > 0
        connection.close()
        until(lambda: site.metric("umbel_requests_total", status="499"))
        assert spy.settled_pages().held == 0
        assert len(spy.batches) == 4


def test_bad_requests_leave_a_running_one_unharmed(lm):
    expected = lm.generate(**QUICK, temperature=1).text
    spy = Spy(lm, pause_after=2)
    with in_thread(lm) as site:
        connection = site.send(TEXT, QUICK)
        assert spy.paused.wait(60)
        for bad in {"top_k": 2.5}, {"temperature": float("nan")}, {"prompt": [-1]}:
            assert site.ask(TEXT, QUICK | bad).status == 400
        spy.resume.set()
        assert Reply.of(connection.getresponse()).json["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    "heavy", [{"prompt": tiny.random_ids(310), "max_tokens": 1}, {"width": 64, "max_tokens": 6}]
)
def test_a_stream_advances_at_every_step_of_a_long_prompt_or_a_wide_beam(lm, heavy):
    spy = Spy(lm, pause_after=1, batch_rows=16)
    with in_thread(lm) as site:
        light = site.send(TEXT, QUICK | {"stream": True})
        assert spy.paused.wait(60)
        other = site.send(TEXT, {"prompt": "a"} | heavy)
        until(lambda: not lm._thread._inbox.empty())
        spy.resume.set()
        assert [Reply.of(c.getresponse()).status for c in (light, other)] == [200, 200]
    start = tuple(lm.encode("Once"))
    own = [sum(s.tokens[: len(start)] == start for s in batch.spans) for batch in spy.batches]
    assert own[:20] == [1] * 20
    assert all(len(batch.spans) > 1 for batch in spy.batches[2:20])


@pytest.mark.parametrize("slow", ["encode", "compile"])
def test_others_are_served_while_one_is_tokenised_or_compiled(lm, monkeypatch, slow):
    owner = type(lm.tokenizer) if slow == "encode" else ConstraintCompiler
    real, entered, leave = getattr(owner, slow), threading.Event(), threading.Event()

    def held_once(*arguments, **keywords):
        if not entered.is_set():
            entered.set()
            assert leave.wait(120)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, slow, held_once)
    with in_thread(lm) as site:
        held = site.send(TEXT, {"prompt": "a", "regex": "b"})
        assert entered.wait(60)
        assert site.ask(TEXT, QUICK).status == 200
        leave.set()
        assert held.getresponse().status == 200


def test_a_full_queue(lm):
    with in_thread(lm, max_queue=2) as site:
        waiting = [site.send(TEXT, ENDLESS) for _ in range(2)]
        until(lambda: site.metric("umbel_requests_in_progress") == 2)
        reply = site.ask(TEXT, QUICK)
        assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        assert site.ask("/health").status == 200
        waiting.pop().close()
        until(lambda: site.metric("umbel_requests_in_progress") == 1)
        assert site.ask(TEXT, QUICK).status == 200


def test_statistics_count_prompts_that_wait(lm):
    spy = Spy(lm, pause_after=0, batch_rows=4)
    with lm.stream(["a"] * 5):
        assert spy.paused.wait(60)
        now = lm.statistics()
        spy.resume.set()
    assert (now.running, now.waiting, now.held_pages) == (2, 3, 2)
    pages = now.held_pages + now.cached_pages + now.free_pages
    assert pages * now.page_size == lm.info.cache_tokens


def test_a_client_that_stops_reading_loses_its_request_and_holds_nothing(lm):
    def held():
        gc.collect()
        return sum(type(each) in (umbel.Event, Continuation) for each in gc.get_objects())

    before = held()
    with in_thread(lm, client_timeout=0.2) as site:
        connection = site.send(TEXT, ENDLESS | {"stream": True, "n": 32, "logprobs": 64})
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        until(lambda: site.metric("umbel_requests_total", status="408"))
        site.wait_until_idle()
        until(lambda: held() <= before)
        *chunks, last = Reply.of(connection.getresponse()).events
    assert all(chunk["choices"] for chunk in chunks)
    assert "read nothing" in last["error"]["message"]


def test_a_client_that_stops_sending(lm):
    with in_thread(lm, client_timeout=0.1) as site:
        connection = site.send(TEXT, b"{", {"content-length": "99"})
        assert connection.getresponse().status == 408
        site.wait_until_idle()


def test_a_mixed_load_gives_every_page_back(llama_folder):
    requests = load.mixed_requests(300, tiny.random_ids(5000))
    with in_process(llama_folder, "--cache-memory=1MB") as site:
        assert load.Target(site.port).load(requests) == {"200": 270, "abandoned": 30}
        site.wait_until_idle()
        assert site.metric("umbel_requests_total", status="499") == 30
    assert site.log == ""


def refuses_connections(site):
    try:
        site.ask("/health")
    except (ConnectionError, http.client.HTTPException):
        return True
    return False


def test_sigterm_lets_a_request_finish(llama_folder):
    with in_process(llama_folder, "--shutdown-timeout=600") as site:
        # The body's last byte is held back, so this request is certain to be in progress.
        body = b'{"prompt": "a", "max_tokens": 200, "ignore_eos": true}'
        connection = site.send(TEXT, body[:-1], {"content-length": str(len(body))})
        until(lambda: site.metric("umbel_requests_in_progress"))
        site.process.terminate()
        until(lambda: refuses_connections(site))
        connection.send(body[-1:])
        assert Reply.of(connection.getresponse()).json["usage"]["completion_tokens"] == 200
        assert site.process.wait(60) == 0
    assert site.log == ""


@pytest.mark.parametrize(
    ("deadline", "signals"), [(0.1, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)]
)
def test_the_deadline_or_a_second_signal_ends_the_rest(llama_folder, deadline, signals):
    with in_process(llama_folder, f"--shutdown-timeout={deadline}") as site:
        whole = site.send(TEXT, ENDLESS)
        stream = site.send(TEXT, ENDLESS | {"stream": True}).getresponse()
        until(lambda: site.metric("umbel_queue_prompts") == 2)
        for each in signals:
            site.process.send_signal(each)
            until(lambda: refuses_connections(site))
        assert Reply.of(stream).events[-1]["error"]["code"] == "shutdown"
        assert whole.getresponse().status == 503
        assert site.process.wait(60) == 0
    assert site.log == ""
