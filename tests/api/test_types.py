"""Editors and type checkers see each call's options."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import write_arguments
from umbel import arguments
from umbel.compatibility import TAKES
from umbel.options import LoadOptions, Options

ROOT, PROGRAMS = Path(__file__).parents[2], Path(__file__).with_name("programs")
PAGES = "README.md", "docs/python.md", "docs/decoding.md", "docs/devices.md", "docs/batch.md"
PAGES += ("docs/tools.md", "docs/adapters.md")
# Reading PyTorch and the like would take most of a minute, and no option's type is theirs to tell.
UNREAD = ["torch", "transformers", "peft", "ray", "pyarrow", "lm_eval", "datasets"]
UNREAD += ["umbel.backends", "umbel.checkpoints", "umbel.decoding", "umbel.engine"]
SETTINGS = f"""
[mypy]
check_untyped_defs = True
no_implicit_reexport = True
follow_imports = silent
[mypy-{",".join(f"{package}.*" for package in UNREAD)}]
follow_imports = skip
ignore_missing_imports = True
"""


def test_the_written_types_are_current():
    assert write_arguments.TARGET.read_text() == write_arguments.source(), "Run: make format"


def test_each_call_shows_what_it_takes():
    batch = {"attention_mask", "pad_id", "per_prompt"}
    for kind, names in (
        (arguments.GenerateArgs, TAKES["beam_search"] | batch),
        (arguments.ScoreArgs, TAKES["score"] | batch),
        (arguments.PerplexityArgs, TAKES["perplexity"] | batch),
        (arguments.PrefillArgs, TAKES["prefill"] | batch),
        (arguments.PredictorArgs, Options.model_fields.keys() - {"seed", "stride"}),
        (arguments.LoadArgs, LoadOptions.model_fields.keys()),
    ):
        assert (kind.__optional_keys__, kind.__required_keys__) == (names, set())


def test_mypy_accepts_right_programs_and_refuses_each_wrong_call(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    for page in map(ROOT.joinpath, PAGES):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        (tmp_path / f"page_{page.stem}.py").write_text("\n".join(blocks), "utf-8")
    # These use Umbel only over HTTP.
    clients = "lm_eval_agreement", "agent_clients"
    examples = [path for path in ROOT.glob("examples/*.py") if path.stem not in clients]
    programs = [*PROGRAMS.glob("*.py"), *examples, *tmp_path.glob("*.py")]
    command = [sys.executable, "-m", "mypy", *programs]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    main = ast.parse((PROGRAMS / "wrong.py").read_text()).body[-1]
    errors = set(re.findall(r"(\w+\.py):(\d+): error", said))
    assert errors == {("wrong.py", str(line.lineno)) for line in main.body}, said
