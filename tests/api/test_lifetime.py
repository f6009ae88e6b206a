"""A process that is interrupted, exits in mid-stream or forks neither hangs nor crashes."""

import signal
import subprocess
import sys

import pytest

PRELUDE = """
import multiprocessing, sys, threading, umbel
ENDLESS = {"max_tokens": 10**9, "context_length": 99, "context_stride": 50, "ignore_eos": True}
def load():
    return umbel.load(sys.argv[1], threads=2)
"""


@pytest.fixture
def start(llama_folder, tmp_path):
    processes = []

    def start(script):
        (tmp_path / "main.py").write_text(PRELUDE + script)
        command = [sys.executable, "-u", tmp_path / "main.py", llama_folder]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def outcome(process):
    return (*process.communicate(timeout=120), process.returncode)


@pytest.mark.parametrize(
    "script",
    [
        "stream = load().stream('a', n=4, **ENDLESS); next(stream)",
        "stream = load().stream('a', width=4, **ENDLESS); next(stream); sys.exit()",
        "branch = load().prefill('a')",
    ],
)
def test_exit_with_work_open(start, script):
    assert outcome(start(script)) == ("", "", 0)


def test_ctrl_c_leaves_the_model_usable(start):
    process = start("""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
lm = load()
def announce(tokens, logits):
    if len(tokens) == 200:
        print("running")
    return logits
try:
    lm.generate("a", processors=[announce], **ENDLESS)
except KeyboardInterrupt:
    print(len(lm.generate("a", max_tokens=3, ignore_eos=True).completions[0].tokens))
""")
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert outcome(process) == ("3\n", "", 0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_beside_a_busy_model(start, method):
    process = start(f"""
def work(seed):
    return load().generate("a", n=2, seed=seed, max_tokens=9)
if __name__ == "__main__":
    stream = load().stream("a", **ENDLESS)
    next(stream)
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(pool.map(work, [1, 2]) == [work(1), work(2)])
""")
    assert outcome(process)[::2] == ("True\n", 0)


@pytest.mark.parametrize("read", ["list(stream)", "stream.result()", "asyncio.run(later.result())"])
def test_a_stream_from_before_a_fork_says_so(start, read):
    process = start(f"""
import asyncio, os
lm = load()
stream, later = lm.stream("a", **ENDLESS), lm.astream("a", **ENDLESS)
asyncio.run(anext(later))
if os.fork() == 0:
    try:
        {read}
    except umbel.UmbelError as error:
        print(error)
    os._exit(0)
os.wait()
""")
    assert outcome(process)[0].startswith("A model does not survive a fork.")


def test_a_future_keeps_its_model_alive_and_can_stop_its_work(start):
    process = start("""
import gc
short = load().submit("a", max_tokens=300, ignore_eos=True)
gc.collect()
print(len(short.result().completions[0].tokens))
lm = load()
lm.submit("a", **ENDLESS).cancel()
print(lm.submit_score("a", ["b"]).result().text, lm.statistics().running)
""")
    assert outcome(process)[0].split() == ["300", "b", "0"]
