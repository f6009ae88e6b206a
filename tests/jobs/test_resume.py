"""No row is lost or doubled, and no other file is harmed."""

import csv
import gzip
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tiny
from umbel.jobs import parquet_output
from umbel.jobs.output import Output

FLAGS = ["--max-tokens", "6", "-n", "2"]


def write_input(rows):
    lines = (f'{{"prompt": "Café {n}"}}\n' if n != 2 else "bad\n" for n in range(rows))
    Path("in.jsonl").write_text("".join(lines), "utf-8")


def unbroken(batch, output):
    """What one run gives, with the seed that `output` was given."""
    seed = Path(f"{output}.job").read_text().partition('"seed": ')[2].partition(",")[0]
    batch("in.jsonl", other := f"unbroken-{output}", *FLAGS, "--seed", seed, status=1)
    return Path(other).read_bytes()


def size(path):
    return Path(path).stat().st_size if Path(path).exists() else 0


@pytest.fixture
def start(llama_folder, batch):
    def process(output, *flags, **settings):
        command = [sys.executable, "-m", "umbel", "batch", "in.jsonl", output, "-m", llama_folder]
        command += [*FLAGS, "--threads", "1", *flags]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings)

    return process


@pytest.mark.parametrize(
    ("output", "lines", "flags"),
    [("out.jsonl", "out.jsonl", []), ("out.parquet", "out.parquet.partial", ["--overwrite"])],
)
def test_kills_at_random_moments(start, batch, output, lines, flags):
    write_input(1200)
    draw = random.Random(0)
    # A shell's background job ignores Ctrl-C, and so would its children.
    start = partial(start, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL))
    for way in signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        goal = size(lines) + draw.randrange(1, 60_000)
        with start(output, *flags, "--concurrency", str(draw.randrange(1, 30))) as process:
            while size(lines) < goal and process.poll() is None:
                time.sleep(0.001)
            process.send_signal(way)
        assert process.returncode == (130 if way == signal.SIGINT else -way)
    assert "Resuming after" in batch("in.jsonl", output, *FLAGS, *flags, status=1)
    assert Path(output).read_bytes() == unbroken(batch, output)


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out.csv"])
def test_a_failure_before_each_file_operation(batch, monkeypatch, output):
    """Starting over another job's files is the most delicate order of steps."""
    write_input(4)
    batch("in.jsonl", f"whole-{output}", *FLAGS, "--seed", "1", status=1)
    sync, steps = os.fsync, 0
    while True:
        batch("in.jsonl", output, "--max-tokens", "1", "--overwrite", status=1)
        left = [steps := steps + 1]

        def fsync(descriptor, left=left):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            batch("in.jsonl", output, *FLAGS, "--seed", "1", "--overwrite", status=(1, 130))
        batch("in.jsonl", output, *FLAGS, "--seed", "1", "--overwrite", status=1)
        assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()
        if left[0] > 0:
            break
    assert steps > 3


def rows_in(output):
    if output.endswith(".parquet"):
        return pq.read_metadata(output).num_rows
    with Path(output).open(encoding="utf-8-sig", newline="") as file:
        return len({r["row"] for r in csv.DictReader(file)} if ".csv" in output else [*file])


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out.csv"])
def test_the_full_job_carries_on_from_a_trial(batch, output):
    write_input(6)
    run = partial(batch, "in.jsonl", output, *FLAGS)
    assert "Wrote 2 rows" in (said := run("--limit", "2"))
    assert "Without --limit" in said
    assert rows_in(output) == 2
    assert "already has 2 of 6 rows" in run("--limit", "1")
    assert "Resuming after 2 of 4" in run("--limit", "4", status=1)
    assert rows_in(output) == 4
    assert "different top_k" in run("--top-k", "3", status=2)
    assert "Resuming after 4 of 6" in (said := run(status=1))
    assert "--limit" not in said
    assert "already has all 6" in run("--limit", "2", status=1)
    assert Path(output).read_bytes() == unbroken(batch, output)
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_a_failure_after_a_trial_loses_no_row_and_leaves_no_short_table(batch, monkeypatch, output):
    write_input(4)
    run = partial(batch, "in.jsonl", output, *FLAGS, "--seed", "1")
    sync, steps = os.fsync, 0
    while True:
        run("--limit", "2", "--overwrite")
        left = [steps := steps + 1]

        def fsync(descriptor, left=left):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            run(status=(1, 130))
        assert not Path(output).exists() or rows_in(output) == 4
        assert "already has all 4" in run(status=1)
        assert Path(output).read_bytes() == unbroken(batch, output)
        if left[0] > 0:
            break
    assert steps > 3


def test_a_trials_table_that_was_edited_is_never_replaced(batch):
    write_input(2)
    run = partial(batch, "in.jsonl", "out.csv", *FLAGS)
    run("--limit", "1")
    trial = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(notes := trial + b"My notes")
    assert "Move it away" in run(status=2)
    assert Path("out.csv").rename("notes.csv").read_bytes() == notes
    assert "Resuming after 1 of 2" in run()
    Path("out.csv").write_bytes(trial)
    assert "was edited" in run(status=2)


def test_an_input_may_be_packed_between_runs(batch):
    write_input(2)
    batch("in.jsonl", "out", *FLAGS, "--limit", "1")
    Path("in.jsonl.gz").write_bytes(gzip.compress(Path("in.jsonl").read_bytes()))
    assert "Resuming after 1 of 2" in batch("in.jsonl.gz", "out", *FLAGS)


def test_any_cut_and_a_power_cuts_hole(batch):
    write_input(4)
    batch("in.jsonl", "out", *FLAGS, status=1)
    whole = Path("out").read_bytes()
    end = whole.index(b"\n")
    cuts = [whole[:cut] for cut in (0, 1, 9, end, end + 1, end + 4, whole.index("é".encode()) + 1)]
    for left in (
        *cuts,
        whole[:-1],
        whole + bytes(9),
        whole[: end + 30] + bytes(9) + whole[end + 39 :],
    ):
        Path("out").write_bytes(left)
        assert "1 of 4 rows failed" in batch("in.jsonl", "out", *FLAGS, status=1)
        assert Path("out").read_bytes() == whole


def test_a_full_disk(start, batch):
    write_input(30)
    for room in 100, 5000, 9000:  # the first is too little for the manifest

        def limit(room=room):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        with start("out", preexec_fn=limit) as process:
            assert "Cannot write out: File too large" in process.stderr.read()
        assert (process.returncode, size("out")) == (1, room if room > 100 else 0)
    batch("in.jsonl", "out", *FLAGS, status=1)
    assert Path("out").read_bytes() == unbroken(batch, "out")


def test_a_disk_that_fills_as_parquet_is_written(batch, monkeypatch):
    def convert(_, file, *__):
        file.write(b"PAR1")
        raise OSError(28, "No space left on device")

    write_input(4)
    with monkeypatch.context() as patch:
        patch.setattr(parquet_output, "convert", convert)
        assert "No space" in batch("in.jsonl", "out.parquet", *FLAGS, status=1)
    assert sorted(map(str, Path().iterdir())) == [
        "in.jsonl",
        "out.parquet.job",
        "out.parquet.partial",
    ]
    batch("in.jsonl", "out.parquet", *FLAGS, status=1)
    assert pq.read_table("out.parquet")["row"].to_pylist() == [0, 1, 2, 3]
    assert "already has all 4" in batch("in.jsonl", "out.parquet", *FLAGS, status=1)
    pq.write_table(pq.read_table("out.parquet").replace_schema_metadata(), "out.parquet")
    assert "not this job's" in batch("in.jsonl", "out.parquet", *FLAGS, status=2)


def test_only_the_same_job_resumes(batch, llama_folder):
    write_input(4)
    model = Path(shutil.copytree(llama_folder, "model"))
    batch("in.jsonl", "out", *FLAGS, "--seed", "1", status=1, model=model)
    whole = Path("out").read_bytes()
    Path("out").write_bytes(part := whole[:-9])

    def refusal(*flags):
        message = batch("in.jsonl", "out", *FLAGS, *flags, status=2, model=model)
        assert Path("out").read_bytes() == part
        return message

    assert "different seed (1, not 2)" in refusal("--seed", "2")
    assert "different top_k (the default, not 3)" in refusal("--top-k", "3")
    assert "different template" in refusal("--template", "{prompt}!")
    assert "different dtype" in refusal("--dtype", "bfloat16")
    assert "chat template" in refusal("--chat-template", "{{ 1 }}")
    tiny.edit_json(model / "config.json", rope_theta=5.0)
    assert "different model" in refusal()
    shutil.copy(llama_folder / "config.json", model)
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][30, 7] += 1e-3
    save_file(tensors, model / "model.safetensors")
    assert "different model" in refusal()
    write_input(5)
    assert "different input" in refusal()

    write_input(4)  # the same contents, under other names and with other limits
    Path("in.jsonl").rename("moved.jsonl")
    batch("moved.jsonl", "out", *FLAGS, "--cache-memory=1MB", "--speculate=0", status=1)
    assert Path("out").read_bytes() == whole


@pytest.mark.parametrize(
    "name", ["out", "out.job", "out.parquet", "out.parquet.partial", "out.csv"]
)
def test_other_files_need_overwrite(batch, name):
    Path("in.txt").write_text("a\n")
    Path(name).write_text("Mine")
    output = name.removesuffix(".job").removesuffix(".partial")
    assert "--overwrite" in batch("in.txt", output, *FLAGS, status=2)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "in.txt": "a\n",
        name: "Mine",
    }
    batch("in.txt", output, *FLAGS, "--overwrite", status=1, model="./missing")
    assert Path(name).read_text() == "Mine"
    assert "Wrote 1 row" in batch("in.txt", output, *FLAGS, "--overwrite")


def test_edits_other_versions_and_the_input_are_safe(batch):
    write_input(4)
    batch("in.jsonl", "out", *FLAGS, status=1)
    lines = Path("out").read_bytes().splitlines(keepends=True)
    Path("out").write_bytes(lines[0] + lines[1] + lines[3])
    assert "Line 3" in batch("in.jsonl", "out", *FLAGS, status=2)
    tiny.edit_json(Path("out.job"), umbel_batch=3)
    assert "another version" in batch("in.jsonl", "out", *FLAGS, status=2)
    Path("link").symlink_to("in.jsonl")
    assert "its input" in batch("in.jsonl", "link", "--overwrite", status=2)
    assert "not a plain file" in batch("in.jsonl", ".", status=2)
    assert "not a plain file" in batch(".", "new", status=2)


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out.csv"])
def test_a_running_job_keeps_its_output(start, output):
    write_input(1)
    with Output(Path(output), Path("in.jsonl")), start(output, "--overwrite") as process:
        assert f"Another job is writing {output}" in process.stderr.read()
    assert process.returncode == 1
