import numpy as np
import pytest

from umbel.backends.native import _kernels


@pytest.fixture(params=_kernels.instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def float_dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
