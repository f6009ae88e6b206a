"""Umbel for this Python: the tree's own code, with its compiled part, and with no network."""

import filecmp
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.processes import run_until
from benchmarks.install import ROOT, SetUpError, log


def provide_umbel(folder: Path, deadline: float) -> None:
    """Builds it in `folder`, for the processes that start later, unless it is installed."""
    if _is_installed():
        return
    log("This Python lacks this tree's Umbel, so it is being built.")
    pip = sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"
    status, output = run_until(deadline, *pip, "--target", folder, ROOT)
    if status != 0:
        raise SetUpError(
            f"{output[-1000:]}\nUmbel could not be built{' in time' * (status is None)}. With no "
            "network that takes scikit-build-core, nanobind, CMake and a C++ compiler. Or, "
            "with one, first install it in that Python's environment, as docs/install.md says."
        )
    paths = str(folder), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    _, found = run_until(deadline + 10, sys.executable, "-c", "import umbel; print(umbel.__file__)")
    if str(folder) not in found:  # an editable install comes before PYTHONPATH
        raise SetUpError(f"Another Umbel hides this tree's. Uninstall it: {found.strip()}")


def _is_installed() -> bool:
    """A copy of an earlier commit would put its figures under this one's name."""
    if not (spec := find_spec("umbel")) or not spec.origin:
        return False
    source, installed = ROOT / "src/umbel", Path(spec.origin).parent
    files = [str(file.relative_to(source)) for file in source.rglob("*.py")]
    same, _, _ = filecmp.cmpfiles(source, installed, files, shallow=False)
    return len(same) == len(files) and find_spec("umbel.backends.native._kernels") is not None
