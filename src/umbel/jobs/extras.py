"""The optional packages."""

from importlib.util import find_spec

from umbel.errors import UmbelError

_PACKAGES = {"parquet": ["pyarrow"], "ray": ["ray", "pyarrow"]}


def require(extra: str, purpose: str) -> None:
    """Imports nothing: Ray reads its settings as it is imported."""
    for package in _PACKAGES[extra]:
        if find_spec(package) is None:
            raise UmbelError(f"{purpose} needs {package}. Run: pip install 'umbel[{extra}]'")
