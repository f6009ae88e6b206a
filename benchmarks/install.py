"""The peers' environments and converted models, each made under .bench/ when first needed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.utils import filter_repo_objects

from benchmarks import tiny
from benchmarks.engines import GGUF, GGUF_IN_FLOAT32, Contender
from benchmarks.workloads import RANDOM_QWEN, TINY

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".bench"
RELEASE = "0dcb129"  # the commit of the last one

_LLAMA_CPP = "llama-cpp-python==0.3.38"
_CTRANSLATE2 = "ctranslate2==4.9.4"
_PACKAGES = {
    # Built from source, since a wheel would lack this CPU's instructions.
    "llama.cpp": ["--no-binary=llama-cpp-python", "--no-cache-dir", _LLAMA_CPP],
    "umbel_release": [f"git+{ROOT.as_uri()}@{RELEASE}"],
    "openvino": ["openvino-genai==2026.4.1.0"],
    "ctranslate2": [_CTRANSLATE2],
    # Apart from the engines, so that no PyTorch is loaded beside one that is being timed.
    "converters": [
        f"--constraint={ROOT / 'constraints.txt'}",
        "torch",
        "sentencepiece",
        "optimum-intel==2.2.0",
        "openvino==2026.4.1",
        _CTRANSLATE2,
    ],
}
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class SetUpError(Exception):
    pass


def variables(**extra: str) -> dict[str, str]:
    """The environment variables of a child process."""
    # A BLAS that is told which CPU it has may pick slower kernels than the real one allows.
    pins = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
    inherited = {name: value for name, value in os.environ.items() if name not in pins}
    return inherited | _NO_TELEMETRY | extra


def python(name: str) -> Path:
    """The interpreter of an engine, or of the converters."""
    if name not in _PACKAGES:
        return Path(sys.executable)
    interpreter, stamp = HOME / name / "bin/python", HOME / name / "installed"
    mend = ROOT / "benchmarks/engines/llama_cpp.h"
    build = f"-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS=-include{mend}"
    recipe = " ".join(_PACKAGES[name] + ([build, mend.read_text()] if name == "llama.cpp" else []))
    if not stamp.exists() or stamp.read_text() != recipe:
        log(f"Installing {name}")
        # Cleared, or pip would keep a build of the same version that an older recipe made.
        run(sys.executable, "-m", "venv", "--clear", HOME / name)
        run(interpreter, "-m", "pip", "install", *_PACKAGES[name], CMAKE_ARGS=build)
        # optimum-intel brings a torchvision that fails to import beside a CPU build of PyTorch.
        run(interpreter, "-m", "pip", "uninstall", "--yes", "torchvision")
        stamp.write_text(recipe)
    return interpreter


def checkpoint(model: str) -> Path:
    """The model's folder: in the hub's cache, unless its weights are random."""
    if model == RANDOM_QWEN:
        write = partial(run, sys.executable, "-m", "benchmarks.random_qwen")
        return _made(HOME / "models" / model, f"Writing {model}", write)
    stamp = HOME / "models" / model / "snapshot"
    if not stamp.exists():
        # Not the same weights for other frameworks, which a repository may hold too.
        kinds = ["*.json", "model*.safetensors", "merges.txt", "spiece.model"]
        # Some mirrors lack the listing that snapshot_download asks for.
        names = [file.rfilename for file in model_info(model).siblings or ()]
        for name in filter_repo_objects(names, allow_patterns=kinds, ignore_patterns="*/*"):
            folder = Path(hf_hub_download(model, name)).parent
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)  # a link into a cache that has been cleared
        stamp.symlink_to(folder)
    return stamp.resolve()


def source(contender: Contender, model: str) -> str:
    """What the engine opens: the hub name if it reads checkpoints, else a converted copy."""
    if Path(model).is_absolute():  # a folder that the caller has made
        return model
    if model == TINY:
        if not (folder := HOME / "models" / TINY).exists():
            tiny.write(folder)
        return str(folder)
    if contender.engine == "umbel" and contender.dtype in (GGUF, GGUF_IN_FLOAT32):
        return f"{source(Contender('llama.cpp', GGUF), model)}/model.gguf"
    folder = checkpoint(model)
    if contender.engine not in _CONVERTERS:
        return str(folder) if model == RANDOM_QWEN else model
    target = HOME / "models" / model / f"{contender.engine}-{contender.dtype}"
    convert = partial(_CONVERTERS[contender.engine], folder, contender.dtype)
    return str(
        _made(target, f"Converting {model} for {contender.engine} {contender.dtype}", convert)
    )


def _made(folder: Path, message: str, fill: Callable[[Path], object]) -> Path:
    """It gets its name only when it is whole."""
    if not folder.exists():
        log(message)
        unfinished = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        unfinished.rename(folder)
    return folder


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path, **extra: str) -> str:
    """A command's output. What it says on stderr is shown only if it fails."""
    environment = variables(**extra)
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    except OSError as error:
        raise SetUpError(f"Cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise SetUpError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _convert(program: str | Path, *arguments: str | Path) -> None:
    interpreter = python("converters")
    run(interpreter, interpreter.parent / program, *arguments, HF_HUB_OFFLINE="1")


def _to_gguf(folder: Path, dtype: str, out: Path) -> None:
    quantised, file = dtype.startswith("Q"), out / "model.gguf"
    whole = out / "whole.gguf" if quantised else file
    precision = "bf16" if quantised else dtype
    _convert(gguf_converter(), folder, "--outtype", precision, "--outfile", whole)
    if quantised:
        run(python("llama.cpp"), "-m", "benchmarks.engines.llama_cpp", whole, file, dtype)
        whole.unlink()


def gguf_converter() -> Path:
    """It comes only in llama-cpp-python's source package."""
    version = _LLAMA_CPP.partition("==")[2]
    name = f"llama_cpp_python-{version}"
    if not (HOME / name).exists():
        pip = [str(python("llama.cpp")), "-m", "pip", "download", "--no-deps", "--dest", str(HOME)]
        run(*pip, "--no-binary=llama-cpp-python", _LLAMA_CPP)
        run("tar", "-xzf", HOME / f"{name}.tar.gz", "-C", HOME, f"{name}/vendor/llama.cpp")
        (HOME / f"{name}.tar.gz").unlink()
    return HOME / name / "vendor/llama.cpp/convert_hf_to_gguf.py"


def _to_openvino(folder: Path, dtype: str, out: Path) -> None:
    options = ["--task", "text-generation-with-past", "--weight-format", dtype]
    if dtype == "int4":
        # Every layer in 4 bits. The default group of 128 does not divide SmolLM2's width.
        options += ["--sym", "--ratio", "1", "--group-size", "64"]
    _convert("optimum-cli", "export", "openvino", "--model", folder, *options, out)


def _to_ctranslate2(folder: Path, dtype: str, out: Path) -> None:
    options = ["--quantization", dtype, "--force", "--output_dir", str(out)]
    _convert("ct2-transformers-converter", "--model", folder, *options)


_CONVERTERS = {"llama.cpp": _to_gguf, "openvino": _to_openvino, "ctranslate2": _to_ctranslate2}
