import pytest

from tests.server.serving import in_process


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
