"""A test that takes `device` runs its kernels in the interpreter, and on a GPU if there is one."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.gpus import CUDA
from umbel.backends.cuda import choice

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


@pytest.fixture
def on_triton(device, monkeypatch):
    """Options for `umbel.load`. The interpreter and a stand-in for graphs make a CPU a card.

    For its speed, products have one tiling and segments are short.
    """
    if device.type == "cpu":
        from tests.support import recorded_graphs
        from umbel.backends.cuda import planner, runner
        from umbel.backends.cuda.kernels import products

        recorded_graphs.install(monkeypatch)
        monkeypatch.setattr(choice, "_is_fit", lambda _: True)
        monkeypatch.setattr(planner, "SEGMENT", 64)
        monkeypatch.setattr(runner, "_MOST_PARTS", 99)
        monkeypatch.setattr(products, "TILINGS", (products.Tiling(32, 128, 64, 4, 1),))
    return {"device": device.type, "backend": "torch", "dtype": "float16", "cache_memory": "4MB"}
