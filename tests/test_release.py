"""Each way to install runs the main job, away from the checkout and without PyTorch."""

import sys

import pytest

from tests.support.builds import ROOT, run

pytestmark = pytest.mark.release

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder)
    return folder


@pytest.mark.parametrize("kind", ["*.whl", "*.tar.gz", "git"])
def test_a_clean_install(packages, tmp_path, kind):
    source = f"git+{ROOT.as_uri()}" if kind == "git" else next(packages.glob(kind))
    run(sys.executable, "-m", "venv", tmp_path)
    run("bin/pip", "install", source, cwd=tmp_path)
    assert "torch" not in run("bin/pip", "list", cwd=tmp_path)
    question = "What is the capital of France?"
    assert "Paris" in run("bin/umbel", "generate", "-m", MODEL, "--chat", question, cwd=tmp_path)
    assert list(tmp_path.glob("lib/*/site-packages/umbel/server/**/index.html"))
