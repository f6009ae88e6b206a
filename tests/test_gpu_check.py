"""`make gpu-check` with no GPU: a rehearsal, its deadlines, and its verdicts on made-up figures."""

import json
import sys
import time

import pytest

from benchmarks.gpu_check import report
from benchmarks.gpu_check.__main__ import ON_A_CARD, REHEARSAL, check
from benchmarks.gpu_check.processes import run_until
from benchmarks.gpu_check.report import COMPILED, EAGER, UMBEL
from benchmarks.gpu_check.session import Session
from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.install import SetUpError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")
CARD = {"name": "a card", "free_bytes": 16 << 30, "bandwidth": 3e12, "versions": {}}


def test_a_rehearsal_writes_its_figures_and_fails_with_a_test(tmp_path):
    (tests := tmp_path / "test_two.py").write_text("def test_a(): pass\ndef test_b(): 1 / 0\n")
    assert not check(REHEARSAL._replace(entrants=[("tiny", UMBEL)], tests=[tests]), tmp_path)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert report.gaps(figures) == []
    results = figures["runs"]["tiny"][UMBEL]
    assert [len(results[name]) for name in ("single", "branch", "beam")] == [3, 3, 3]
    assert (results["info"]["kernels"], results["seeded"]["runs"]) == ("portable", 10)
    assert all(words in figures["tests"]["summary"] for words in ("1 passed", "1 failed"))
    assert (tmp_path / "report.md").read_text() == report.render(figures)


def test_with_no_gpu_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SetUpError, match="There is no GPU"):
        check(ON_A_CARD, tmp_path)


def test_a_command_is_stopped_at_its_deadline():
    assert run_until(time.monotonic() + 0.1, "sleep", "999") == (None, "")


def session_in(folder, seconds):
    plan = ON_A_CARD._replace(seconds=seconds)
    return Session(plan, time.monotonic(), folder, folder, card=CARD, commit="0")


def test_what_had_no_time_or_no_room_is_reported(tmp_path):
    session_in(tmp_path, 0).run()
    text = (tmp_path / "report.md").read_text()
    assert "Tests: none ran; out of time" in text
    assert "- 1B, Umbel, single: out of time" in text
    assert "- 8B, Umbel, single: too large" in text
    assert text.count("| not measured |") == 8


def test_the_shapes_are_those_of_the_real_models():
    assert [round(SHAPES[name].bytes / 2e6) for name in ("135M", "1B", "8B")] == [134, 1236, 8030]


def test_targets_are_judged(tmp_path):
    figures = session_in(tmp_path, 0).figures
    runs, seeded = figures["runs"], {"runs": 10, "texts": 1}
    # 128 steps read 2.47 GB each, which at 3 TB/s takes 0.106 s; and for the 8B, 15 GB and 0.641 s.
    runs["1B"][UMBEL] |= {"single": [0.2, 0.1, 9], "branch": [1], "seeded": seeded | {"results": 1}}
    runs["8B"][UMBEL] |= {"single": [1], "seeded": seeded | {"results": 2}}
    runs["1B"][EAGER] |= {"single": [1.2], "branch": [7.9], "beam": [9]}
    runs["1B"][COMPILED] |= {"single": [0.4]}
    assert [(target.found[:5], target.verdict) for target in report.targets(figures)] == [
        ("64.1%", "missed"),
        ("52.8%", "met"),
        ("6.00", "met"),
        ("7.90", "missed"),
        ("", "not measured"),
        ("1 in ", "met"),
        ("2 in ", "missed"),
        ("", "not measured"),
    ]
    assert "| 1B | single | 0.200 s | 1.200 s | 0.400 s | 6.00 | 2.00 |" in report.render(figures)
