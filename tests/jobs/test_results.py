"""What a job writes, against the library."""

import json
import math
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import fields as fields_of
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import umbel
from umbel import extras
from umbel.errors import DeviceMemoryError
from umbel.jobs import parquet_output
from umbel.jobs.answers import answers
from umbel.jobs.recipe import Recipe

HI = [{"role": "user", "content": "Hi"}]
SHORT = ["--max-tokens", "5"]


def plain(generation):
    return {k: v for k, v in generation.to_dict().items() if k != "cached_tokens"}


def own(record):
    return {k: v for k, v in record.items() if k not in ("row", "input")}


def test_a_job_is_the_librarys_batch_at_any_concurrency(answered, shared_model):
    prompts = ["Once", "Once", HI, [5, 6], "", "a\u2028b\x85", *(f"{i} " * i for i in range(40))]
    rows = [{"messages" if p is HI else "prompt": p, "width": 9, "n": "x"} for p in prompts]
    expected = shared_model.generate(prompts, n=3, max_tokens=5, top_logprobs=2, seed=7)
    flags = [*SHORT, "-n", "3", "--top-logprobs", "2", "--seed", "7", "--concurrency"]
    for concurrency in "1", "5", "128":
        assert answered(rows, *flags, concurrency) == [
            {"row": number, **plain(generation), "input": rows[number]}
            for number, generation in enumerate(expected)
        ]


def test_a_rows_options_come_before_the_jobs(answered, shared_model):
    cases = [
        {"n": 2, "seed": 3},
        {"width": 3},
        {"max_tokens": None, "logit_bias": {"5": -math.inf}},
    ]
    rows = [{"prompt": "a", "options": o} for o in (*cases, json.dumps(cases[0] | {"n": 2.0}))]
    for record, options in zip(answered(rows, *SHORT), [*cases, cases[0]], strict=True):
        options = {"seed": record["seed"], **options, "max_tokens": 5}
        assert own(record) == plain(shared_model.generate("a", **options))


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["--column", "Text"], "{x}"),
        (["--template", "{{{text}}} {a.b} {list}"], '{{x}} 007 [1, "é"]'),
        (["--chat", "--system", "S"], [{"role": "system", "content": "S"}, *HI]),
    ],
)
def test_making_the_prompt(answered, shared_model, flags, prompt):
    (record,) = answered([{"prompt": "Hi", "text": "{x}", "a.b": "007", "list": [1, "é"]}], *flags)
    assert record["prompt_tokens"] == shared_model.encode(prompt)


def test_openais_requests(answered, shared_model):
    schema = {"enum": [1, 2]}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    cases = [
        ({"messages": HI, "max_completion_tokens": 3, "stream": False}, {"max_tokens": 3}),
        ({"messages": HI, "logprobs": True, "top_logprobs": 2}, {"top_logprobs": 2}),
        ({"messages": HI, "response_format": response_format}, {"json_schema": schema}),
        ({"prompt": "a", "logprobs": 1, "n": 2, "stop": None}, {"top_logprobs": 1, "n": 2}),
        ({"messages": HI, "tools": [], "tool_choice": "none", "parallel_tool_calls": True}, {}),
    ]
    rows = [
        {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": body}
        for body in (*({"model": "m", **body} for body, _ in cases), {"prompt": "a", "tools": [{}]})
    ]
    *good, tools, embedding = answered([*rows, rows[0] | {"url": "/v1/embeddings"}], status=1)
    for record, row, (body, options) in zip(good, rows, cases, strict=False):
        expected = shared_model.generate(body.get("prompt", HI), seed=record["seed"], **options)
        if "json_schema" in options:
            for each in record, *record["completions"]:
                assert each.pop("parsed") == int(expected.text)
        assert (own(record), record["input"]) == (plain(expected), row)
    assert "tools[0] has the name" in tools["error"]
    assert "/v1/embeddings" in embedding["error"]


def test_openais_developer_is_the_system(answered, shared_model):
    body = {"messages": [{"role": "developer", "content": "S"}, *HI]}
    (record,) = answered([{"custom_id": "x", "body": body}], *SHORT, "--chat", "--system", "T")
    assert record["prompt_tokens"] == shared_model.encode([{"role": "system", "content": "S"}, *HI])
    assert record["input"]["body"] == body


def test_openais_fields_that_disagree_fail_the_row(answered):
    clashes = [
        {"logprobs": 1, "top_logprobs": 2},
        {"json_schema": {"enum": [1]}, "response_format": {"type": "json_object"}},
    ]
    rows = [{"custom_id": "x", "body": {"prompt": "a", **clash}} for clash in clashes]
    for record, clash in zip(answered(rows, status=1), clashes, strict=True):
        assert all(name in record["error"] for name in clash)


def test_classifying(answered, shared_model):
    labels = [" a", " time there", "s"]
    (record,) = answered(["Once"], *(f"--score={label}" for label in labels))
    scores = [each.score for each in shared_model.score("Once", labels).completions]
    assert [(c["text"], c["score"]) for c in record["completions"]] == [
        *zip(labels, scores, strict=True)
    ]
    shares = [math.exp(score) / sum(map(math.exp, scores)) for score in scores]
    assert [c["probability"] for c in record["completions"]] == pytest.approx(shares, rel=1e-12)
    assert record["label"] == labels[scores.index(max(scores))]
    assert answered(["Once"], *(f"--score={label}" for label in labels)) == [record]


def test_bad_rows_become_error_lines(answered, batch):
    bad = [
        ({"text": "a"}, "no 'prompt'"),
        ({"prompt": 7}, "should be text"),
        ({"prompt": ["a", "b"]}, "not a token id"),
        ({"prompt": "x" * 999}, "999 tokens"),
        ({"prompt": "a", "messages": HI}, "both"),
        ({"messages": [{"role": "user"}]}, "Message 0"),
        ({"messages": []}, "should be a list"),
        ({"prompt": "a", "options": ["A", "B"]}, "If the field is data"),
        ({"prompt": "a", "options": {"top_k": 2.5}}, "top_k=2.5"),
        ({"prompt": "a", "options": {"pad_id": 0}}, "pad_id"),
        ({"prompt": "a", "options": {"prompt": "b"}}, "prompt is not an option"),
        ({"prompt": "a", "options": dict.fromkeys("zyxwvuts", 1)}, "s is not an option"),
        ({"prompt": "a", "options": {"json_schema": "[" * 5000}}, "nested too deep"),
        (None, "Line 27"),
    ]
    good = {"prompt": "a", "nan": math.nan}
    records = answered([row for each, _ in bad for row in (each, good)], *SHORT, status=1)
    assert [record["row"] for record in records] == list(range(2 * len(bad)))
    for record, (row, words) in zip(records[::2], bad, strict=True):
        assert record.keys() == {"row", "error", "input"}
        assert record["input"] == row
        assert words in record["error"]
    assert all(r["input"] == {"prompt": "a", "nan": None} and r["text"] for r in records[1::2])
    again = batch("in.jsonl", "out.jsonl", *SHORT, status=1)
    assert "14 of 28 rows failed" in again
    assert "Row 0: The row has no 'prompt'" in again


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--regex", "("], "regex"),
        (["--top-logprobs", "999"], "vocabulary"),
        (["--score", "a", "--top-k", "3"], "top_k"),
        (["--score", "a", "--score", "a"], "different"),
        (["--template", '{"a": 1}'], "{{"),
        (["--template", "plain"], "name of a field"),
        (["--system-template", "{a}"], "needs chat"),
        (["--chat", "--system", "S", "--system-template", "{a}"], "Give one"),
        (["--chat", "--system-template", "{a}"], "'prompt' and 'a'"),
        (["--score", "a", "--score-column", "b"], "each row its labels"),
        (["--score-column", "b"], "'prompt' and 'b'"),
        (["--limit", "0"], "--limit"),
        (["--template", "{a}", "--column", "a"], "Give one"),
        (["--system", "S"], "--chat"),
        (["--workers", "2"], "--ray"),
        (["--encoding", "hex"], "not an encoding"),
    ],
)
def test_what_would_fail_every_row_is_refused_and_leaves_no_file(batch, flags, words):
    Path("in.txt").write_text("a\n")
    assert words in batch("in.txt", "out.jsonl", *flags, status=2)
    assert list(Path().iterdir()) == [Path("in.txt")]


def test_a_missing_extra_gives_its_install_command(batch, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    monkeypatch.setitem(sys.modules, "ray", None)  # come what may, no Ray starts here
    Path("in.txt").write_text("a\n")
    assert "install 'pyarrow>=20'" in batch("in.txt", "out.parquet", status=1)
    assert "install 'ray[data]>=" in batch("in.txt", "out.jsonl", "--ray", status=1)


@pytest.mark.parametrize("flag", ["--device=cpu", "--backend=native", "--dtype=int8"])
def test_gpus_that_would_stand_idle_are_refused(batch, monkeypatch, flag):
    monkeypatch.setitem(sys.modules, "ray", None)  # come what may, no Ray starts here
    Path("in.txt").write_text("a\n")
    assert "no use for" in batch("in.txt", "out", "--ray", "--gpus-per-worker=1", flag, status=2)


def without_nulls(value):
    if isinstance(value, dict):
        return {k: without_nulls(v) for k, v in value.items() if v is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "flags", [[*SHORT, "--top-logprobs=2", "--prompt-logprobs"], ["--score=a", "--score=b"]]
)
def test_parquet_holds_what_the_lines_do(batch, flags):
    rows = [{"id": "007", "prompt": "a"}, {"messages": HI, "options": {"top_logprobs": 1}}, {}]
    names = "id", "prompt", "messages", "options"
    pq.write_table(
        pa.table({name: [row.get(name) for row in rows] for name in names}), "in.parquet"
    )
    for output in "out.jsonl", "out.parquet":
        batch("in.parquet", output, "--seed", "3", *flags, status=1)
    lines = list(map(json.loads, Path("out.jsonl").read_bytes().splitlines()))
    assert without_nulls(pq.read_table("out.parquet").to_pylist()) == without_nulls(lines)
    assert [without_nulls(line["input"]) for line in lines] == rows
    assert not Path("out.parquet.partial").exists()


def test_parquet_has_a_column_for_each_field_of_a_result():
    schema = parquet_output.results_table([], pa.array([]), scored=False).schema
    assert {f.name for f in fields_of(umbel.Generation)} - set(schema.names) == {"cached_tokens"}
    completion = schema.field("completions").type.value_type
    assert {f.name for f in fields_of(umbel.Completion)} == {f.name for f in completion}


@pytest.mark.parametrize("group_bytes", [1, 10**6])
def test_a_field_of_no_one_type_is_json_in_parquet(batch, monkeypatch, group_bytes):
    monkeypatch.setattr(parquet_output, "_GROUP_BYTES", group_bytes)
    fields = {"mixed": [1, "a"], "number": [1, 2.5], "huge": [2**62 + 1, 0.5], "empty": [{}, {}]}
    fields |= {"grows": [{"a": 1}, {"b": "x"}], "prompt": ["a", "b"]}
    rows = [{name: values[index] for name, values in fields.items()} for index in (0, 1)]
    Path("in.json").write_text(json.dumps([*rows, 5]))
    batch("in.json", "out.parquet", *SHORT, f"--seed={2**64 - 1}", status=1)
    table = pq.read_table("out.parquet")
    first, second, unreadable = table["input"].to_pylist()
    assert [first[name] for name in fields][:4] == ["1", 1.0, str(2**62 + 1), "{}"]
    assert [second[name] for name in fields] == [
        '"a"',
        2.5,
        "0.5",
        "{}",
        {"a": None, "b": "x"},
        "b",
    ]
    assert (unreadable, table["seed"][0].as_py()) == (None, -1)


def test_rows_start_behind_a_slow_one_and_reading_stays_bounded(shared_model):
    read, slow = [], Future()

    class SlowAtFirst:
        def submit(self, prompts, **options):
            if prompts == ["32"]:
                slow.set_result(shared_model.generate(["0"], **options))
            return slow if prompts == ["0"] else shared_model.submit(prompts, **options)

    rows = (read.append(n) or (n, {"prompt": str(n)}) for n in range(10**9))
    assert next(answers(SlowAtFirst(), Recipe({"max_tokens": 1}), 0, rows, 2))["row"] == 0
    assert len(read) == 33


def test_long_rows_do_not_pile_up_behind_a_slow_one(shared_model):
    read = []

    class Slow(Future):
        def result(self):
            raise TimeoutError

    class SlowAtFirst:
        def submit(self, prompts, **options):
            return Slow() if prompts == ["0"] else shared_model.submit(prompts, **options)

    rows = (read.append(n) or (n, {"prompt": str(n), "doc": "a" * 2**20}) for n in range(10**9))
    with pytest.raises(TimeoutError):
        next(answers(SlowAtFirst(), Recipe({"max_tokens": 1}), 0, rows))
    assert len(read) == 64


def test_a_job_starts_no_thread(shared_model, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", None)
    rows = [(n, {"prompt": str(n)}) for n in range(300)]
    for recipe in Recipe({"max_tokens": 2}), Recipe({}, labels=["a", "b"]):
        records = answers(shared_model, recipe, 0, rows)
        assert [r["row"] for r in records if r["completions"]] == list(range(300))


def test_an_engine_that_fails_is_no_rows_error(lm):
    lm.close()
    with pytest.raises(umbel.UmbelError, match="closed"):
        list(answers(lm, Recipe({}), 0, [(0, {"prompt": "a"})]))


def test_a_full_device_is_no_rows_error():
    class Full:
        def submit(self, prompts, **options):
            (outcome := Future()).set_exception(DeviceMemoryError("cuda ran out of memory"))
            return outcome

    with pytest.raises(DeviceMemoryError):
        list(answers(Full(), Recipe({}), 0, [(0, {"prompt": "a"})]))


def test_a_terminal_gets_a_bar(llama_folder, tmp_path):
    (tmp_path / "in.txt").write_text("a\n" * 99)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "umbel", "batch", "in.txt", "out", "-m", llama_folder, *SHORT]
    shown, terminal = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=theirs, cwd=tmp_path, env=terminal):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"99 of 99 rows" in shown
    assert b"rows/s, 0:00:00 left" in shown


def test_a_row_with_an_image_or_audio_fails_by_name(answered):
    picture = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
    sound = [{"role": "assistant", "content": "a", "audio": {"id": "1"}}]
    rows = [{"messages": picture}, {"custom_id": "a", "body": {"messages": sound}}]
    first, second = answered(rows, status=1)
    assert "has an image" in str(first["error"])
    assert "has audio" in str(second["error"])
