"""The kernels under GCC's sanitizers: `make sanitize`."""

import os
import platform

import pytest

from tests.support.blocks import write_for_layer
from tests.support.builds import build_extension, build_layer, run, run_kernel_tests

pytestmark = pytest.mark.sanitize


def test_addresses_and_undefined_behaviour(tmp_path):
    extension = build_extension(tmp_path, "UMBEL_SANITIZE")
    assert "__asan_init" in run("nm", "--dynamic", extension)
    # The runtime must load before Python, and find the C++ library there to intercept exceptions.
    libraries = (
        run("g++", f"-print-file-name=lib{name}.so").strip() for name in ("asan", "stdc++")
    )
    settings = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    run_kernel_tests(extension, "--capture=sys", env=os.environ | settings)


def test_races(tmp_path):
    program = build_layer(tmp_path, "g++", ["-g", "-fsanitize=thread"], {"portable": []})
    write_for_layer(tmp_path)
    # ThreadSanitizer cannot place its shadow memory under the widest address randomisation.
    assert "portable q6_k weights" in run("setarch", platform.machine(), "-R", program, tmp_path)
