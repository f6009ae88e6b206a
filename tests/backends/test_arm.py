"""The Arm kernels, cross-compiled and run under QEMU, beside the portable ones."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.blocks import assert_products, write_for_layer
from tests.support.builds import build_layer, built_once
from tests.support.rig import as_inputs
from umbel.model.quantised import PACKED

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
    return run(program, "neoverse-n1", blocks[0])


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


@pytest.mark.parametrize("isa", ["neon", "neondot"])
@pytest.mark.parametrize("dtype", PACKED)
def test_ggml_blocks_against_the_gguf_package(results, blocks, isa, dtype):
    x, weights, whole = blocks[1], blocks[2][dtype], results[isa, dtype, "23"]
    assert_array_equal(results[isa, dtype, "weights"], weights[62])
    assert_products(whole.reshape(len(x), -1)[:, : len(weights)], as_inputs(isa, dtype, x), weights)
    for rows in "721":
        assert_array_equal(results[isa, dtype, rows], whole)


def test_a_cpu_without_the_dot_product_is_not_given_it(program):
    assert {isa for isa, _, _ in run(program, "cortex-a53")} == {"neon", "portable"}
