"""On a CPU without AVX-512, build those kernels on SIMDe's emulation and run their tests."""

import subprocess
import sys
from pathlib import Path

import pytest

from umbel.backends.native import _kernels

ROOT = Path(__file__).parents[2]
HERE = _kernels.instruction_sets()

pytestmark = [
    pytest.mark.skipif("avx512bf16" in HERE, reason="this CPU runs the AVX-512 kernels itself"),
    pytest.mark.skipif("avx2" not in HERE, reason="the emulation is built on AVX2"),
    pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev"),
]

RUN_TESTS = """
import importlib.util, sys, pytest
name = "umbel.backends.native._kernels"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[name])
assert sys.modules[name].instruction_sets()[:3] == ["avx512bf16", "avx512vnni", "avx512"]
sys.exit(pytest.main(["-q", "-k", "avx512 and not emulated", "tests/backends"]))
"""


def run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    settings = [f"-Cbuild-dir={folder}", "-Ccmake.define.UMBEL_EMULATE_AVX512=ON"]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, *settings, ".")
    return folder


def test_the_kernel_tests_pass(build):
    assert " passed" in run(sys.executable, "-c", RUN_TESTS, next(build.glob("_kernels*.so")))


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx512vnni", "avx512bf16"])
def test_wide_code_cannot_leak_to_a_narrow_cpu(build, isa):
    """The linker could substitute any exported function for its baseline twin."""
    symbols = run("nm", "--extern-only", "--defined-only", next(build.rglob(f"isa_{isa}.cpp.o")))
    assert len(symbols.splitlines()) == 1, symbols
