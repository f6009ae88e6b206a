"""The examples, and the Python in the manual, run as they stand."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("example", "pattern"),
    [
        ("self_consistency", r"Answer: \d+, with \d+ of 8 votes"),
        ("best_of_n", r"Best: \S"),
        ("tree_search", r"Found: .*\bmoon\b"),
        ("tool_loop", r"Called get_weather with \{'city'.*\n(.*\n)*[1-9]\d+ of \d+ prompt"),
        ("sample_while_training", r"Step  0(?!.*carrot).*\n(.*\n)+Step 12.*wild carrot"),
    ],
)
def test_example(example, pattern, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example, "HuggingFaceTB/SmolLM2-135M-Instruct"])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.large
def test_group_relative_policy_gradient_raises_the_reward(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["policy_gradient"])
    runpy.run_path(str(ROOT / "examples/policy_gradient.py"), run_name="__main__")
    rewards = list(map(float, re.findall(r"reward (\S+),", capsys.readouterr().out)))
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3]) > 0


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/decoding.md", "docs/tools.md"]
)
def test_the_python_of_a_page(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()
