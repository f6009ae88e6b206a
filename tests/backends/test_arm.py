"""The Arm kernels, cross-compiled and run under QEMU, beside the portable ones."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.builds import build_layer

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = ["float32", "bfloat16", "float16", "int8", "int4"]

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    flags = ["-Wall", "-Werror", "-static", "-DUMBEL_ARM"]
    sets = {"neon": [], "neondot": ["-march=armv8.2-a+dotprod"], "portable": []}
    return build_layer(tmp_path_factory.mktemp("arm"), COMPILER, flags, sets)


def run(program, cpu):
    output = subprocess.check_output([EMULATOR, "-cpu", cpu, program], text=True)
    lines = map(str.split, output.splitlines())
    return {tuple(words[:3]): np.array(words[3:], np.float32) for words in lines}


@pytest.fixture(scope="module")
def results(program):
    return run(program, "neoverse-n1")


def distance(ours, theirs):
    return abs(ours - theirs).max() / theirs.std()


@pytest.mark.parametrize("isa", ["neon", "neondot"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_the_portable_kernels(results, isa, dtype):
    ours, theirs = (
        {name: values for (*key, name), values in results.items() if key == [each, dtype]}
        for each in (isa, "portable")
    )
    assert distance(ours["product"], theirs["product"]) < 1e-5
    # A last bit can tip the rounding of a key to bfloat16, or of an input to 8 bits.
    limit = {"float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-3}.get(dtype, 0.1)
    assert distance(ours["whole"], theirs["whole"]) < limit
    assert_array_equal(ours["chunked"], ours["whole"])
    assert_array_equal(ours["singly"], ours["whole"])
    assert distance(ours["blocks"], theirs["blocks"]) < limit
    assert_array_equal(ours["blocks-singly"], ours["blocks"])
    assert_array_equal(ours["draws"], theirs["draws"])
    assert_array_equal(ours["whole"], results["neon", dtype, "whole"])


def test_a_cpu_without_the_dot_product_is_not_given_it(program):
    assert {isa for isa, _, _ in run(program, "cortex-a53")} == {"neon", "portable"}
