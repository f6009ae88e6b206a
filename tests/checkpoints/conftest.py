from tests.pytorch.conftest import one_thread  # noqa: F401 - for the oracles
