"""The optional packages, and the command that adds one to the Python that is running."""

import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from umbel.errors import UmbelError

# By module, its name in messages, and its requirement as pyproject.toml has it. A line names these
# and never Umbel: that name on PyPI is not ours, and a checkout would be compiled again.
PACKAGES = {
    "torch": ("PyTorch", "torch>=2.6,<3"),
    "transformers": ("transformers", "transformers>=4.57,<6"),
    "peft": ("PEFT", "peft>=0.17,<1"),
    "fastapi": ("FastAPI", "fastapi>=0.115,<1"),
    "prometheus_client": ("prometheus-client", "prometheus-client>=0.20,<1"),
    "uvicorn": ("uvicorn", "uvicorn>=0.30,<1"),
    "pyarrow": ("pyarrow", "pyarrow>=20"),
    "ray": ("Ray", "ray[data]>=2.61,<2.64"),
}
EXTRAS = {
    "torch": ("torch",),
    "transformers": ("transformers", "torch"),
    "peft": ("peft",),
    "serve": ("fastapi", "prometheus_client", "uvicorn"),
    "parquet": ("pyarrow",),
    "ray": ("ray", "pyarrow"),
}


def require(extra: str, purpose: str, error: type[UmbelError] = UmbelError) -> None:
    """Imports nothing: Ray reads its settings as it is imported."""
    if missing := [module for module in EXTRAS[extra] if find_spec(module) is None]:
        raise error(f"{purpose} needs {PACKAGES[missing[0]][0]}. {how_to_install(*missing)}")


def how_to_install(*modules: str, upgrade: bool = False) -> str:
    """The last sentence of a message. What follows its colon works in any folder."""
    requirements = [PACKAGES[module][1] for module in modules]
    install = shlex.join(["install", *["--upgrade"] * upgrade, *requirements])
    python = shlex.quote(sys.executable)
    if _is_externally_managed():
        return (
            "The system manages this Python, so make an environment that sees its packages, and "
            f"use `python -m umbel` there: {python} -m venv --system-site-packages ~/.venvs/umbel "
            f"&& . ~/.venvs/umbel/bin/activate && python -m pip {install}"
        )
    if find_spec("pip"):
        return f"Run: {python} -m pip {install}"
    if shutil.which("uv"):  # whose environments have no pip
        return f"Run: uv pip {install} --python {python}"
    return f"Run: {python} -m ensurepip && {python} -m pip {install}"


def _is_externally_managed() -> bool:
    """As Debian's and Homebrew's are outside a virtual environment. pip refuses those (PEP 668)."""
    marker = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
    return sys.prefix == sys.base_prefix and marker.is_file()
