"""A dry run foretells the job, and does none of it."""

import json
from pathlib import Path

import pytest

import umbel
from tests.support.tiny import CONTEXT


def write(*rows):
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_it_shows_what_the_model_would_see_and_touches_nothing(batch, shared_model, monkeypatch):
    monkeypatch.setattr(umbel, "load", pytest.fail)
    texts = ["Hi ", "\x1b[2J", "c", "not shown"]
    write(*texts)
    Path("out.csv").write_text("Mine")
    said = batch("in.jsonl", "out.csv", "--dry-run", "--chat", "--overwrite", "--max-tokens=4")
    counts = [len(shared_model.encode([{"role": "user", "content": text}])) for text in texts]
    assert said.startswith(
        f"Row 0, {counts[0]} tokens:\n<s><|turn|>user\nHi </s><|turn|>assistant\n∎"
    )
    assert "user\n\\x1b[2J</s>" in said
    assert "not shown" not in said
    assert said.endswith(
        f"{sum(counts)} tokens, and the longest {max(counts)}.\n0 rows won't fit.\n"
    )
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "out.csv"]
    assert Path("out.csv").read_text() == "Mine"
    assert "\n2 rows. " in batch("in.jsonl", "--dry-run", "--limit=2")


@pytest.mark.parametrize(
    ("flags", "too_long"),
    [(["--max-tokens=4"], 2), (["--width=2", "--max-tokens=4"], 2), (["--score=xxxx"], 3)],
)
def test_its_counts_are_the_jobs(batch, answered, flags, too_long):
    rows = [{"prompt": [5] * size} for size in (1, CONTEXT - 1, CONTEXT + 1)]
    records = answered([*rows, "x" * 10**6, {"no": "prompt"}, 5], *flags, status=1)
    errors = [record["error"] for record in records if "error" in record]
    assert len(errors) == too_long + 2
    said = batch("in.jsonl", "--dry-run", *flags)
    assert f"{too_long} rows won't fit. Row {4 - too_long}: {errors[0]}\n" in said
    assert f"2 rows will fail for another reason. Row 4: {errors[-2]}\n" in said
    assert ("1 row will have less room than --max-tokens. Row 1" in said) == (too_long == 2)


def test_a_context_that_slides(batch):
    write({"prompt": [5] * 9}, {"prompt": [5] * 8})
    said = batch("in.jsonl", "--dry-run", "--context-length=8")
    assert "0 rows won't fit.\n1 row will lose the prompt's start" in said


def test_only_a_dry_run_needs_no_output(batch):
    write("a")
    assert "Missing argument 'OUTPUT'" in batch("in.jsonl", status=2)
    assert "would mislead" in batch("in.jsonl", "out.xlsx", "--dry-run", status=2)
