"""Marks for tests that need a GPU."""

import pytest
import torch


def needs(found, what):
    return [pytest.mark.gpu, pytest.mark.skipif(not found, reason=f"needs {what}")]


CUDA = pytest.param("cuda", marks=needs(torch.cuda.is_available(), "a CUDA GPU"))
TWO_CUDA = pytest.param("cuda", marks=needs(torch.cuda.device_count() > 1, "two CUDA GPUs"))
MPS = pytest.param("mps", marks=needs(torch.backends.mps.is_available(), "an Apple GPU"))
# For tests with many cases, which would otherwise fill the report with skips.
DEVICES = ["cpu", *(gpu for gpu in (CUDA, MPS) if not gpu.marks[1].args[0])]
