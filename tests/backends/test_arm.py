"""The Arm kernels, cross-compiled and run under QEMU, beside the portable ones."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.blocks import assert_products, write_for_layer
from tests.support.builds import build_layer, built_once
from tests.support.rig import BFLOAT16_DOT, as_inputs
from umbel.model.quantised import PACKED

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = ["float32", "bfloat16", "float16", "int8", "int4"]
SETS = ["neon", "neondot", "neonbf16"]

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    flags = ["-Wall", "-Werror", "-static", "-DUMBEL_ARM", "-DUMBEL_UNROLL="]
    sets = {"neon": [], "neondot": ["-march=armv8.2-a+dotprod"], "portable": []}
    sets["neonbf16"] = ["-march=armv8.2-a+dotprod+i8mm+bf16"]
    return built_once(tmp_path_factory, "arm", lambda to: build_layer(to, COMPILER, flags, sets))


def run(program, cpu, *arguments):
    output = subprocess.check_output([EMULATOR, "-cpu", cpu, program, *arguments], text=True)
    lines = map(str.split, output.splitlines())
    return {tuple(words[:3]): np.array(words[3:], np.float32) for words in lines}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    return folder, *write_for_layer(folder)


@pytest.fixture(scope="module")
def results(program, blocks):
    return run(program, "max", blocks[0])


def distance(ours, theirs):
    return abs(ours - theirs).max() / theirs.std()


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_the_portable_kernels(results, isa, dtype):
    ours, theirs = (
        {name: values for (*key, name), values in results.items() if key == [each, dtype]}
        for each in (isa, "portable")
    )
    assert distance(ours["product"], theirs["product"]) < 1e-5
    # A last bit can tip the rounding of a key to bfloat16, or of an input to 8 bits.
    limit = {"float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-3}.get(dtype, 0.1)
    if rounds_its_inputs := isa in BFLOAT16_DOT and dtype == "bfloat16":
        limit = 2**-8 * 16  # five products, and the largest of 9,000 errors
    assert distance(ours["whole"], theirs["whole"]) < limit
    assert_array_equal(ours["chunked"], ours["whole"])
    assert_array_equal(ours["singly"], ours["whole"])
    assert distance(ours["blocks"], theirs["blocks"]) < limit
    assert_array_equal(ours["blocks-singly"], ours["blocks"])
    assert_array_equal(ours["draws"], theirs["draws"])
    assert np.array_equal(ours["whole"], results["neon", dtype, "whole"]) != rounds_its_inputs


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("dtype", PACKED)
def test_ggml_blocks_against_the_gguf_package(results, blocks, isa, dtype):
    x, weights, whole = blocks[1], blocks[2][dtype], results[isa, dtype, "23"]
    assert_array_equal(results[isa, dtype, "weights"], weights[62])
    assert_products(whole.reshape(len(x), -1)[:, : len(weights)], as_inputs(isa, dtype, x), weights)
    for rows in "721":
        assert_array_equal(results[isa, dtype, rows], whole)


@pytest.mark.parametrize(("cpu", "sets"), [("cortex-a53", SETS[:1]), ("neoverse-n1", SETS[:2])])
def test_a_cpu_is_given_only_what_it_has(program, cpu, sets):
    assert {isa for isa, _, _ in run(program, cpu)} == {*sets, "portable"}
