"""Which back end runs a model, and where. PyTorch is imported only if a GPU may be there."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from umbel.errors import OptionError
from umbel.extras import require
from umbel.options import LoadOptions

# NVIDIA's driver, the same under WSL, and AMD's, whose GPUs PyTorch also calls cuda.
_GPU_FILES = "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"


class Placement(NamedTuple):
    backend: Literal["native", "torch"]
    device: str


def place(options: LoadOptions, home: str | None = None) -> Placement:
    """`home` is the device of a live module, which device="auto" then stays on."""
    for_torch = {
        f"device={options.device!r}": options.device not in ("auto", "cpu"),
        f"tensor_parallel={options.tensor_parallel}": options.tensor_parallel > 1,
        "compile=True": options.compile,
        "backend='torch'": options.backend == "torch",
    }
    for_native = {
        "backend='native'": options.backend == "native",
        f"dtype={options.dtype!r}": options.dtype in ("int8", "int4"),
    }
    needs_torch, needs_native = (
        next((option for option, given in wishes.items() if given), None)
        for wishes in (for_torch, for_native)
    )
    if needs_torch and needs_native:
        raise OptionError(
            f"{needs_native} is for the native back end, and {needs_torch} for PyTorch's, which "
            "runs float32, bfloat16 and float16. Leave one out."
        )
    if needs_native:
        return Placement("native", "cpu")
    if needs_torch:
        require("torch", needs_torch, OptionError)
    device = options.device
    if device == "auto":
        device = home or ("cuda" if _has_cuda() else "cpu")
    return Placement("torch" if needs_torch or device != "cpu" else "native", device)


def _has_cuda() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(Path(file).exists() for file in _GPU_FILES) or not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()
