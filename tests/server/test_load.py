"""A real server beside costly requests: it answers others, keeps its memory, and recovers."""

import json
import os
import re
import resource
import signal
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from benchmarks import neighbours
from tests.server.serving import CHAT, ENDLESS, HI, TEXT, Reply, in_process, in_thread, until
from tests.support import tiny
from tests.support.shell import run
from tests.support.spy import Spy
from umbel.decoding.grammars import ConstraintCompiler
from umbel.server import limits, trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

QUICK = {"prompt": "Once", "max_tokens": 20, "seed": 0, "ignore_eos": True}
CACHE = 64 * 10**6
# What the clients of each kind hear, if their requests end at all.
REFUSALS = {
    "16 prompts of a million characters": "more than 9000 tokens, but the context holds 9000",
    "16 grammars of 4,000 rules": "grammar cannot be used: .* 0.5 seconds .--compile-timeout.",
}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    path = tiny.write_llama(tmp_path_factory.mktemp("long"))
    tiny.edit_json(path / "config.json", max_position_embeddings=9000)
    return path


@pytest.fixture(scope="module")
def capped(long_model):
    with in_process(long_model, f"--cache-memory={CACHE}", "--compile-timeout=0.5") as site:
        resource.prlimit(site.process.pid, resource.RLIMIT_DATA, (2**31, 2**31))
        site.expected = site.ask(TEXT, QUICK).json["choices"]
        site.idle_bytes = peak_bytes(site.process.pid)
        yield site
    assert (site.process.returncode, site.log) == (0, "")


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


@pytest.mark.parametrize(("kind", "bodies"), neighbours.costly().items(), ids=neighbours.costly())
def test_a_costly_neighbour(capped, kind, bodies):
    before = capped.metric("umbel_generated_tokens_total")
    with neighbours.beside(capped.port, bodies) as outcomes:
        if kind in REFUSALS:
            until(lambda: outcomes.total() >= 2)
        else:
            until(lambda: capped.metric("umbel_generated_tokens_total") > before + 800)
        for _ in range(3):
            assert capped.ask(TEXT, QUICK).json["choices"] == capped.expected
            assert capped.ask("/health").status == 200
    assert all(re.search(REFUSALS.get(kind, "200"), outcome) for outcome in outcomes), outcomes
    capped.wait_until_idle()
    assert peak_bytes(capped.process.pid) < capped.idle_bytes + CACHE + 300 * 10**6


def test_an_ambiguous_grammar_fails_by_name_in_the_end(capped):
    word = tiny.VOCAB - 1  # a token of several letters
    fields = {"prompt": "a", "max_tokens": 999, "logit_bias": {word: 100}}
    reply = capped.ask(TEXT, fields | {"grammar": "start: s\ns: s s s s | s s s | s s | /./"})
    assert reply.status == 400
    assert re.match("grammar cannot be used: .*limit", reply.json["error"]["message"])


def test_a_schema_that_takes_too_much_memory(lm):
    def either(index):
        return [{"type": "object", "required": [f"{name}{index}" * 999]} for name in "ab"]

    schema = {"allOf": [{"anyOf": either(index)} for index in range(13)]}
    with in_thread(lm, compile_timeout=999) as site:
        reply = site.ask(TEXT, {"prompt": "a", "json_schema": schema})
        assert (reply.status, reply.json["error"]["param"]) == (400, "json_schema")
        assert "limit of 256 MiB" in reply.json["error"]["message"]
        assert site.ask(TEXT, {"prompt": "a", "json_schema": {"type": "null"}}).status == 200


def test_a_compile_ends_when_its_client_leaves_and_holds_up_no_other(llama_folder, tmp_path):
    # Orphans go to the server, as they do when it is a container's first process.
    (tmp_path / "sitecustomize.py").write_text("import ctypes; ctypes.CDLL(None).prctl(36, 1)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with in_process(llama_folder, "--compile-timeout=9999", PYTHONPATH=path) as site:

        def on_trial():
            return [child for parent in children(site.process.pid) for child in children(parent)]

        slow = site.send(TEXT, {"prompt": "a", "grammar": neighbours.chain(5000)})
        until(lambda: len(children(site.process.pid)) == 2 and on_trial())
        (trial,) = on_trial()
        assert (
            site.ask(TEXT, QUICK | {"ignore_eos": False, "regex": "b"}).json["choices"][0]["text"]
            == "b"
        )
        assert on_trial() == [trial]
        slow.close()
        until(lambda: site.metric("umbel_requests_total", status="499"))
        assert not on_trial()
        assert not Path(f"/proc/{trial}").exists()
    assert site.log == ""


def test_a_grammar_with_no_descriptors_for_its_trial_is_told_to_come_back(llama_folder):
    with in_process(llama_folder) as site:
        pid, limit = site.process.pid, resource.RLIMIT_NOFILE
        assert site.ask(TEXT, QUICK).status == 200
        before = resource.prlimit(pid, limit)
        resource.prlimit(pid, limit, (len(os.listdir(f"/proc/{pid}/fd")) + 3, before[1]))  # noqa: PTH208
        reply = site.ask(TEXT, {"prompt": "a", "regex": "b"})
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        assert "Too many open files" in reply.json["error"]["message"]
        resource.prlimit(pid, limit, before)
        assert site.ask(TEXT, {"prompt": "a", "regex": "b"}).status == 200
    assert site.log == ""


@pytest.mark.parametrize("padding", [0, 2**16], ids=["small", "large"])
def test_grammars_that_pass_slowly_hold_up_only_each_other(lm, monkeypatch, padding):
    real, leave, passed = ConstraintCompiler.compile, threading.Event(), []

    async def trial(self, line):
        is_slow = "slow" in line
        if is_slow and self._command[-1] == "0.25":
            return {"status": -signal.SIGPROF}
        passed.append(line)
        return {"text": ""}

    def compile(self, options, matcher, **others):
        assert "slow" not in (options.regex or "") or leave.wait(200)
        return real(self, options, matcher, **others)

    def body(regex):
        return json.dumps({"prompt": "a", "regex": regex}) + " " * padding

    monkeypatch.setattr(trials._Round, "run", trial)
    monkeypatch.setattr(ConstraintCompiler, "compile", compile)
    with in_thread(lm) as site, ExitStack() as stack:
        stack.callback(leave.set)
        slow = [stack.enter_context(closing(site.send(TEXT, body(f"slow{n}")))) for n in range(3)]
        until(lambda: len(passed) == 3)
        assert site.ask(TEXT, body("b")).status == 200
        leave.set()
        assert [each.getresponse().status for each in slow] == [200] * 3


def test_large_bodies_have_a_limit_between_them(lm):
    body = b'{"prompt": "a", "max_tokens": 1' + b" " * 99_000 + b"}"
    with in_thread(lm, max_body=100_000) as site, ExitStack() as stack:
        held = [site.send(TEXT, body[:-1], {"content-length": str(len(body))}) for _ in range(8)]
        for connection in held:
            stack.callback(connection.close)
        until(lambda: site.metric("umbel_requests_in_progress") == 8)
        until(lambda: site.ask(TEXT, body).status == 429)
        assert site.ask(TEXT, QUICK).status == 200
        for connection in held:
            connection.send(body[-1:])
        assert {Reply.of(connection.getresponse()).status for connection in held} == {200}
        assert site.ask(TEXT, body).status == 200


@pytest.mark.parametrize(
    ("name", "fields"), [("max_tokens", {}), ("logprobs", {"logprobs": 9, "stream": True})]
)
def test_an_answer_cannot_grow_for_ever(lm, monkeypatch, name, fields):
    monkeypatch.setattr(limits, "_ANSWER_TOKENS", 2000)
    monkeypatch.setattr(limits, "_ANSWER_LOGPROBS", 3000)
    with in_thread(lm) as site:
        reply = site.ask(TEXT, ENDLESS | {"n": 20} | fields)
        error = (reply.events[-1] if fields else reply.json)["error"]
        assert (error["param"], error["code"]) == (name, "over_limit")
        site.wait_until_idle()


@pytest.mark.parametrize(
    "prompt", ["Once upon a time " * 9, [7] * 30, HI], ids=["text", "ids", "chat"]
)
def test_the_scores_of_a_prompt_are_limited_by_its_tokens(lm, monkeypatch, prompt):
    monkeypatch.setattr(limits, "_ANSWER_LOGPROBS", 10 * len(lm.encode(prompt)))
    path, name = (CHAT, "messages") if prompt is HI else (TEXT, "prompt")
    fields = {name: prompt, "prompt_logprobs": True, "max_tokens": 1}
    with in_thread(lm) as site:
        assert site.ask(path, fields | {"top_logprobs": 9}).status == 200
        error = site.ask(path, fields | {"top_logprobs": 10}).json["error"]
        assert (error["param"], error["code"]) == ("logprobs", "over_limit")


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\nGET /"]
)
def test_a_connection_with_no_request_is_closed(lm, sent):
    with in_thread(lm, client_timeout=0.2) as site, site.connect() as connection:
        connection.sendall(sent)
        answer = b"".join(iter(lambda: connection.recv(999), b""))
        assert answer.count(b"200 OK") == sent.count(b"/health")


def test_a_request_in_progress_is_not_idle(lm):
    spy = Spy(lm, pause_after=1)
    with in_thread(lm, client_timeout=0.2) as site, closing(site.send(TEXT, QUICK)) as waiting:
        assert spy.paused.wait(60)
        for _ in range(2):
            with site.connect() as idle:
                assert idle.recv(1) == b""
        spy.resume.set()
        assert waiting.getresponse().status == 200


def test_running_out_of_descriptors_logs_one_line_and_sheds_the_idle(llama_folder):
    with in_process(llama_folder, "--client-timeout=0") as site, ExitStack() as stack:
        resource.prlimit(site.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        idle = [stack.enter_context(site.connect()) for _ in range(260)]
        assert site.ask(TEXT, QUICK).status == 200
        assert idle[0].recv(1) == b""
    (line,) = site.log.splitlines()
    assert "Too many open files" in line


def test_health_fails_while_a_step_does_not_end(lm):
    spy = Spy(lm, pause_after=1)
    with in_thread(lm, stall_timeout=0.1) as site, closing(site.send(TEXT, QUICK)) as waiting:
        assert spy.paused.wait(60)
        until(lambda: site.ask("/health").status == 503)
        assert site.ask("/health").json["error"]["code"] == "stalled"
        spy.resume.set()
        assert waiting.getresponse().status == 200
        until(lambda: site.ask("/health").status == 200)


@pytest.mark.parametrize("stuck", ["Engine._run", "Preparer.tasks"])
def test_the_deadline_holds_whatever_is_running(llama_folder, tmp_path, stuck):
    (tmp_path / "sitecustomize.py").write_text(f"""
import pathlib, threading
from umbel.api.preparation import Preparer
from umbel.engine.engine import Engine
real, folder = {stuck}, pathlib.Path(__file__).parent
def stuck(*arguments):
    if (folder / "stick").exists():
        (folder / "stuck").touch()
        threading.Event().wait()
    return real(*arguments)
{stuck} = stuck
""")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with in_process(llama_folder, "--shutdown-timeout=0.1", PYTHONPATH=path) as site:
        (tmp_path / "stick").touch()
        waiting = site.send(TEXT, QUICK)
        until((tmp_path / "stuck").exists)
        site.process.send_signal(signal.SIGTERM)
        assert waiting.getresponse().status == 503
        assert site.process.wait(60) == 0
    assert site.log == ""


def test_a_job_of_many_rows_and_of_huge_ones_under_a_cap_on_memory(long_model, tmp_path):
    rows = ["Once upon " * 10**5] * 30 + [f"Row {row}" for row in range(600)]
    (tmp_path / "in.txt").write_text("\n".join(rows))
    job = "-m umbel batch", tmp_path / "in.txt", tmp_path / "out.jsonl", "-m", long_model
    flags = "--max-tokens=99 --ignore-eos --threads=2 --cache-memory=64MB"
    script = f"ulimit -v 2000000; exec {sys.executable} {' '.join(map(str, job))} {flags}"
    run(["env", "OPENBLAS_NUM_THREADS=2", "RAYON_NUM_THREADS=2", "bash", "-c"], script, status=1)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert ["but the context holds" in line for line in lines] == [True] * 30 + [False] * 600
