"""A test that takes `device` runs its kernels in the interpreter, and on a GPU if there is one."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.gpus import CUDA

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]  # it is made for Linux alone


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def launches():
    """Kernels run in the interpreter, and their names are listed here."""
    from tests.support.no_card import interpreted

    with interpreted() as names:
        yield names


@pytest.fixture(params=["cpu", *([CUDA] if torch.cuda.is_available() else [])])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("launches")
    return torch.device(request.param)
