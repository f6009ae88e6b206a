import pytest

import umbel
from tests.server.scripted import Script, write_model
from tests.server.serving import in_process, in_thread


@pytest.fixture(scope="session")
def site(llama_folder):
    """A real server process with the model of `shared_model`."""
    with in_process(llama_folder) as site:
        yield site
        site.wait_until_idle()
    # Whatever the tests sent, nothing failed inside, and no prompt was logged.
    assert (site.process.returncode, site.log) == (0, "")


@pytest.fixture
def client(site):
    return site.client


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A site with a `model` that knows tools, and the `script` that it follows."""
    folder = write_model(tmp_path_factory.mktemp("scripted"))
    with umbel.load(folder, threads=1) as model, in_thread(model) as site:
        site.model, site.script = model, Script(model)
        yield site
        site.wait_until_idle()
