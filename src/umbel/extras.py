"""The optional packages."""

from importlib.util import find_spec

from umbel.errors import UmbelError

_PACKAGES = {
    "torch": {"torch": "PyTorch"},
    "serve": {"fastapi": "FastAPI", "uvicorn": "uvicorn", "prometheus_client": "prometheus-client"},
    "parquet": {"pyarrow": "pyarrow"},
    "ray": {"ray": "Ray", "pyarrow": "pyarrow"},
    "transformers": {"transformers": "transformers", "torch": "PyTorch"},
    "peft": {"peft": "PEFT"},
}


def require(extra: str, purpose: str, error: type[UmbelError] = UmbelError) -> None:
    """Imports nothing: Ray reads its settings as it is imported."""
    for module, name in _PACKAGES[extra].items():
        if find_spec(module) is None:
            raise error(f"{purpose} needs {name}: pip install 'umbel[{extra}]'")
