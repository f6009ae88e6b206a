import pytest

import umbel
from tests.support import tiny
from umbel.api import loading


@pytest.fixture(scope="session", autouse=True)
def no_gpu_unless_asked():
    """Most tests are of the native back end's promises, on a machine with a GPU too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_GPU_FILES", ())
        yield


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def shared_model(llama_folder):
    with umbel.load(llama_folder) as model:
        yield model


@pytest.fixture
def lm(llama_folder):
    """A tiny model with an empty cache."""
    with umbel.load(llama_folder) as model:
        yield model
