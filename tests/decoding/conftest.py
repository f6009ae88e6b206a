"""Each test here that loads a model runs on both back ends, and on a GPU if there is one."""

from functools import partial

import pytest
import torch

import umbel
from tests.support.agreement import Nearly

BACKENDS = {
    "native": {"backend": "native"},
    "torch": {"backend": "torch", "device": "cpu"},
    "cuda": {"device": "cuda", "cache_memory": "64MB"},
}


def pytest_generate_tests(metafunc):
    if {"tmp_path", "tmp_path_factory", "llama_folder"} & set(metafunc.fixturenames):
        gpu = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []
        metafunc.parametrize("backend", ["native", "torch", *gpu], indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def backend(request):
    """The name of the one that `umbel.load` now takes."""
    name = getattr(request, "param", "native")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(umbel, "load", partial(umbel.load, **BACKENDS[name]))
        yield name


@pytest.fixture
def same(backend):
    """Wraps an expected result. Only the native back end promises the same bits."""
    return (lambda expected: expected) if backend == "native" else Nearly


@pytest.fixture(scope="module")
def shared_model(llama_folder, backend):
    with umbel.load(llama_folder) as model:
        yield model
