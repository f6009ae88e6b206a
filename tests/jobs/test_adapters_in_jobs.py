"""`--lora`, in a job and in the other commands."""

import json
import sys

import pytest

import umbel
from tests.support import tiny
from umbel.cli.main import main

FLAGS = ["--max-tokens", "6", "--lora", "a=a", "--lora", "b=b"]


@pytest.fixture
def texts(llama_folder, tmp_path):
    loras = {name: tiny.write_lora(tmp_path / name, rank) for name, rank in (("a", 3), ("b", 5))}
    with umbel.load(llama_folder, lora=loras) as lm:
        found = {n: lm.generate("Once", adapter=n, max_tokens=6).text for n in (None, "a", "b")}
    assert len(set(found.values())) == 3
    return found


def test_each_row_chooses(answered, texts, llama_folder):
    models = "b", str(llama_folder), "c"
    rows = [{"prompt": "Once"}, {"prompt": "Once", "options": {"adapter": "a"}}]
    rows += [{"custom_id": name, "body": {"model": name, "prompt": "Once"}} for name in models]
    rows += [{"prompt": "Once", "options": {"adapter": "./a"}}]
    *good, unknown, path = answered(rows, *FLAGS, status=1)
    assert [row["text"] for row in good] == [texts[name] for name in (None, "a", "b", None)]
    assert "'c' does not exist" in unknown["error"]
    assert "not the name of a loaded adapter" in path["error"]
    records = answered(rows[:2], *FLAGS, "--adapter", "b")
    assert [row["text"] for row in records] == [texts["b"], texts["a"]]


@pytest.mark.usefixtures("texts")
def test_a_job_does_not_resume_with_other_adapters(answered, batch, tmp_path):
    answered([{"prompt": "Once"}], *FLAGS)
    batch("in.jsonl", "out.jsonl", *FLAGS)
    assert "a different model" in batch("in.jsonl", "out.jsonl", *FLAGS[:2], status=2)
    tiny.write_lora(tmp_path / "b", 6)
    assert "a different model" in batch("in.jsonl", "out.jsonl", *FLAGS, status=2)


@pytest.mark.usefixtures("texts")
def test_a_dry_run_refuses_the_adapters_that_the_job_would(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Once", "options": {"adapter": "c"}}')
    flags = ["in.jsonl", "--dry-run", *FLAGS]
    assert "Give one of ['a', 'b']" in batch(*flags)
    assert "does not split adapters" in batch(*flags, "--tensor-parallel=2", status=2)
    assert "runs through transformers" in batch(*flags, "--backend=transformers", status=2)


@pytest.mark.usefixtures("texts")
def test_a_dry_run_has_each_adapters_chat_template(answered, batch, tmp_path, monkeypatch):
    settings = {"chat_template": "{{ messages[0].content }}?"}
    (tmp_path / "b/tokenizer_config.json").write_text(json.dumps(settings))
    rows = [{"prompt": "Hi", "options": {"adapter": name}} for name in ("a", "b")]
    rows += [{"custom_id": name, "body": {"model": name, "prompt": "Ho"}} for name in ("b", "c")]
    *good, unknown = answered(rows, *FLAGS, "--chat", status=1)
    monkeypatch.setattr(umbel, "load", pytest.fail)
    said = batch("in.jsonl", "--dry-run", *FLAGS, "--chat")
    seen = "<s><|turn|>user\nHi</s><|turn|>assistant\n", "Hi?", "Ho?"
    for record, text in zip(good, seen, strict=True):
        assert f"Row {record['row']}, {len(record['prompt_tokens'])} tokens:\n{text}∎" in said
    assert said.endswith(f"1 row will fail for another reason. Row 3: {unknown['error']}\n")
    assert "./gone" in batch("in.jsonl", "--dry-run", "--lora", "a=./gone", status=1)


def test_the_other_commands(llama_folder, texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["umbel", *words, "-m", str(llama_folder)])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == status
        return capsys.readouterr()[bool(status)]

    for flags in ["--lora", "x=b", "--adapter", "x"], ["--adapter", "b"]:
        out = run("generate", "Once", "--max-tokens=6", "--json", *flags)
        assert json.loads(out)["text"] == texts["b"]
    assert "x (rank 5, " in run("info", "--lora", "x=b")
    for words, said in (
        (["generate", "a", "--lora", "x=b"], "add --adapter x"),
        (["generate", "--lora", "b"], "NAME=SOURCE"),
        (["info", "--lora", "x=a", "--lora", "x=b"], "two adapters"),
        (["serve", "--lora", "x=a", "--name", "x"], "the name of the model itself"),
        (["info", "--lora", "x=a", "--adapter", "x"], "not one of --lora"),
    ):
        assert said in run(*words, status=2)
