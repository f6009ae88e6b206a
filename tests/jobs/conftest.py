import json
import sys

import pytest

from umbel.cli.main import main


@pytest.fixture
def batch(llama_folder, tmp_path, monkeypatch, capsys):
    """Runs the command in this process and in `tmp_path`, and returns its stderr, after
    the report of a dry run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UMBEL_DEBUG", "1")

    def run(*arguments, status=0, model=llama_folder):
        words = ["umbel", "batch", *arguments, "-m", model, "--threads", "1"]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code in (status if isinstance(status, tuple) else [status]), err
        assert not out or "--dry-run" in words
        return out + err

    return run


@pytest.fixture
def answered(batch, tmp_path):
    """The output's records for some rows."""

    def run(rows, *flags, status=0):
        (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        batch("in.jsonl", "out.jsonl", "--overwrite", *flags, status=status)
        lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    return run
