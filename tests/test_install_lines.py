"""Every install line, in the docs and in messages, can be pasted."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from umbel import UmbelError, extras

ROOT = Path(__file__).parents[1]
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_messages_and_docs_name_what_the_extras_declare():
    declared = {extra: set(requirements) for extra, requirements in DECLARED.items()}
    assert {e: {extras.PACKAGES[m][1] for m in ms} for e, ms in extras.EXTRAS.items()} == declared
    page = (ROOT / "docs/install.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*`.venv/bin/pip install (.*)` \|$", page, re.MULTILINE)
    assert {extra: set(shlex.split(line)) for extra, line in rows} == declared


def test_no_line_asks_a_registry_for_umbel_or_counts_on_a_bare_pip():
    patterns = "README.md", "docs/*.md", "examples/*.py", "src/**/*.py"
    bad = re.compile(
        r"""(pip|tool) install[^`\n]* ["']?umbel\b|(^|[`:])\s*pip3? install [^`]""", re.M
    )
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert bad.search("Run: pip install .")
    assert bad.search("python -m pip install 'umbel[torch]'")
    assert [file.name for file in files if bad.search(file.read_text())] == []


@pytest.mark.parametrize(
    ("has", "calls"),
    [
        ("pip", ["-m|pip|install|pyarrow>=20|"]),
        ("uv", ["pip|install|pyarrow>=20|--python|{python}|"]),
        ("neither", ["-m|ensurepip|", "-m|pip|install|pyarrow>=20|"]),
    ],
)
def test_a_shell_reads_the_line_as_it_is_meant(tmp_path, monkeypatch, has, calls):
    python = tmp_path / "Jo's python"
    for program in python, *[tmp_path / "uv"] * (has == "uv"):
        program.write_text("#!/bin/sh\nprintf '%s|' \"$@\"; echo\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(extras, "_is_externally_managed", lambda: False)
    monkeypatch.setattr(extras, "find_spec", lambda name: name if name == has else None)
    with pytest.raises(UmbelError, match="Writing needs pyarrow") as raised:
        extras.require("parquet", "Writing")
    line = str(raised.value).partition(": ")[2]
    ran = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout.splitlines() == [call.format(python=python) for call in calls]


def test_a_python_that_the_system_manages_gets_an_environment_first(tmp_path, monkeypatch):
    (tmp_path / "EXTERNALLY-MANAGED").touch()
    monkeypatch.setattr(extras.sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setattr(sys, "prefix", sys.base_prefix)
    assert "-m venv" in extras.how_to_install("torch")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))  # as in a virtual environment
    assert "-m venv" not in extras.how_to_install("torch")
