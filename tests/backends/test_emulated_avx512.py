"""On a CPU without AVX-512, build those kernels on SIMDe's emulation and run their tests."""

from functools import partial
from pathlib import Path

import pytest

from tests.support.builds import build_extension, built_once, run, run_kernel_tests
from umbel.backends.native import _kernels

HERE = _kernels.instruction_sets()

pytestmark = [
    pytest.mark.skipif("avx512bf16" in HERE, reason="this CPU runs the AVX-512 kernels itself"),
    pytest.mark.skipif("avx2" not in HERE, reason="the emulation is built on AVX2"),
    pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs libsimde-dev"),
]


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    build = partial(build_extension, option="UMBEL_EMULATE_AVX512")
    return built_once(tmp_path_factory, "emulated", build)


def test_the_kernel_tests_pass(extension):
    # Emulation is slow, so whole models run once for each dtype, on the newest instruction set.
    lacking = " or ".join(isa for isa in ("avx512", "avx512vnni", "avx512bf16") if isa not in HERE)
    run_kernel_tests(
        extension, "-k", f"({lacking}) and (not invariance or avx512bf16 and warm_cache)"
    )


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx512vnni", "avx512bf16"])
def test_wide_code_cannot_leak_to_a_narrow_cpu(extension, isa):
    """The linker could substitute any exported function for its baseline twin."""
    symbols = run(
        "nm", "--extern-only", "--defined-only", next(extension.parent.rglob(f"isa_{isa}.cpp.o"))
    )
    assert len(symbols.splitlines()) == 1, symbols
