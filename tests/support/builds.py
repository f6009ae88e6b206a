"""Other builds of the kernels."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"

_RUN_TESTS = """
import importlib.util, sys, pytest
name = "umbel.backends.native._kernels"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[name])
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def run(*command, cwd=ROOT, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_once(tmp_path_factory, name, build):
    """The path that `build(folder)` returns. All the processes of a test run share the result."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    folder.mkdir(exist_ok=True)
    with (folder / "result").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if not (folder / "result").read_text():
            record.write(str(build(folder)))
    return Path((folder / "result").read_text())


def build_extension(folder, option):
    settings = [f"-Cbuild-dir={folder}", f"-Ccmake.define.{option}=ON"]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, *settings, ".")
    return next(folder.glob("_kernels*.so"))


def run_kernel_tests(extension, *arguments, env=None):
    names = ["kernels", "quantised", "fixed_point", "attention", "sampler", "door", "invariance"]
    names += ["experts", "recurrent", "ggml_blocks", "low_rank"]
    files = [f"tests/backends/test_{name}.py" for name in names]
    assert " passed" in run(
        sys.executable, "-c", _RUN_TESTS, extension, *arguments, *files, env=env
    )


def build_layer(folder, compiler, flags, instruction_sets):
    """tests/backends/layer.cpp, as a program. `instruction_sets` has the flags of each."""
    sources = {source: [] for source in CSRC.glob("*.cpp") if source.stem != "bindings"}
    sources[ROOT / "tests/backends/layer.cpp"] = []
    sources |= {CSRC / f"kernels/isa_{isa}.cpp": own for isa, own in instruction_sets.items()}
    command = [compiler, "-std=c++17", "-O1", "-ffp-contract=off", "-pthread", f"-I{CSRC}", *flags]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda file: run(*command, *sources[file], "-c", file, cwd=folder), sources))
    run(*command, *folder.glob("*.o"), "-o", folder / "layer")
    return folder / "layer"
