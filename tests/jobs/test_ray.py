"""A real Ray, and only ever in a network namespace that has nothing but loopback."""

import gzip
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")

FLAGS = ["-n", "2", "--max-tokens", "4", "--seed", "1"]


@pytest.fixture(scope="module")
def isolated():
    """The start of a command line."""
    for rights in [], ["--map-root-user"]:
        prefix = ["unshare", *rights, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*prefix, "true"], check=True, capture_output=True)
            return prefix
    pytest.skip("Ray runs only in a network namespace, and unshare or ip cannot make one here")


@pytest.fixture
def command(llama_folder):
    return [sys.executable, "-m", "umbel", "batch", "in.txt", "out", "-m", llama_folder, *FLAGS]


def one_process(batch, rows):
    Path("in.txt").write_text("".join(f"Once {n}\n" for n in range(rows)))
    batch("in.txt", "expected", *FLAGS)
    return Path("expected").read_bytes()


@contextmanager
def running(command):
    with Path("stderr").open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def kill_a_worker(process):
    """One of this job's, once some rows are out."""
    import psutil

    while not (Path("out").exists() and Path("out").stat().st_size):
        assert process.poll() is None, Path("stderr").read_text()
        time.sleep(0.02)
    workers = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] * ("ray::MapWorker" in "".join(child.cmdline()[:1]))
    # The other may be starting still, and its loss would cost no row.
    max(workers, key=lambda worker: worker.cpu_times().user).kill()


def test_two_workers_of_which_one_is_killed(isolated, command, batch):
    expected = one_process(batch, 1500)
    watched = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", "calls"]
    watched = watched if shutil.which("strace") else []
    with running([*isolated, *watched, *command, "--ray", "--workers", "2"]) as process:
        kill_a_worker(process)
        assert Path("out").stat().st_size < len(expected)
        sockets = "".join(Path(f"/proc/{process.pid}/net/tcp{v}").read_text() for v in ("", 6))
        assert process.wait() == 0, Path("stderr").read_text()
    assert Path("out").read_bytes() == expected
    assert "Wrote 1,500 rows" in Path("stderr").read_text()
    listening = set(re.findall(r": (\w+):\w+ \w+:\w+ 0A", sockets))
    assert {address[-8:] for address in listening} == {"0100007F"}  # 127.0.0.1
    if watched:
        named = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
        calls = Path("calls").read_text(errors="replace")
        assert set(re.findall(named, calls)) - {"::1"} == {"127.0.0.1"}
        assert "htons(53)" not in calls  # no name was looked up


def test_retries_are_capped_and_one_process_can_finish(isolated, command, batch):
    expected = one_process(batch, 1500)
    with running([*isolated, *command, "--ray", "--workers", "1", "--retries", "0"]) as process:
        kill_a_worker(process)
        assert process.wait() == 1
    assert "umbel: Ray gave up" in Path("stderr").read_text().splitlines()[-1]
    assert "Resuming after" in batch("in.txt", "out", *FLAGS)
    assert Path("out").read_bytes() == expected


@pytest.mark.large
def test_a_trial_of_gzipped_multiple_choice_into_csv(isolated, batch, llama_folder):
    rows = ({"q": {"text": f"Once {n}"}, "choices": ["a", f"{n}"]} for n in range(9))
    Path("in.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    Path("template").write_text("{q.text} \n")
    flags = ["--template", "template", "--score-column", "choices"]
    batch("in.jsonl.gz", "expected.csv", *flags, "--limit", "7")
    batch("in.jsonl.gz", "out.csv", *flags, "--limit", "2")
    command = [sys.executable, "-m", "umbel", "batch", "in.jsonl.gz", "out.csv", "-m", llama_folder]
    with running([*isolated, *command, *flags, "--limit", "7", "--ray", "--workers=1"]) as process:
        assert process.wait() == 0, Path("stderr").read_text()
    assert "Wrote 5 rows" in Path("stderr").read_text()
    assert Path("out.csv").read_bytes() == Path("expected.csv").read_bytes()


def test_a_cluster_and_a_pipeline_of_ones_own(isolated, command, batch, shared_model):
    expected = one_process(batch, 40)
    shutil.copy("expected.job", "out.job")
    Path("out").write_bytes(expected[:9000])
    script, model = Path(__file__).with_name("on_a_cluster.py"), shared_model.info.source
    with running([*isolated, sys.executable, script, model, *command]) as process:
        assert process.wait() == 0, Path("stderr").read_text()
    assert Path("out").read_bytes() == expected

    rows = sorted(pickle.loads(Path("pipeline.pickle").read_bytes()), key=lambda row: row["row"])
    chats = [[{"role": "user", "content": f"Once {n}"}] for n in range(9)]
    generations = shared_model.generate(chats, seed=1, n=2, max_tokens=4)
    assert [row["completions"] for row in rows] == [g.to_dict()["completions"] for g in generations]
    assert [row["input"]["text"] for row in rows] == list(map(str, range(9)))
