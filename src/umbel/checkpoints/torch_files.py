"""Files that `torch.save` wrote. They are pickles, so only data is let out of them."""

import re
import threading
import warnings
from argparse import Namespace
from collections.abc import Mapping
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from umbel.checkpoints.files import read_bytes, some
from umbel.checkpoints.pickle_size import TooLargeError
from umbel.checkpoints.pickles import STAND_INS
from umbel.checkpoints.torch_size import check_torch_size
from umbel.errors import CheckpointError
from umbel.extras import how_to_install, require
from umbel.model.weights import HELD_AS, Tensor

if TYPE_CHECKING:
    import torch

_WEIGHTS_KEYS = ("model_state_dict", "model_state", "model", "state_dict", "lora")
_MOST_ELEMENTS = 32  # for each byte of a file: enough for 64 layers that share 16-bit weights
_AGAIN = "Load it with its training code, and save only model.state_dict() and plain values."
_allow_list_lock = threading.Lock()  # PyTorch has one list for the whole process


def read_torch_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The model's tensors, and whatever else the file holds."""
    saved = _load(path)
    import torch

    def holds_weights(value: object) -> bool:
        values = value.values() if isinstance(value, Mapping) else [None]
        return bool(value is not None and values) and all(map(torch.is_tensor, values))

    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{path} holds no state dict. Save model.state_dict() in it.")
    key = next((key for key in _WEIGHTS_KEYS if holds_weights(saved.get(key))), None)
    if key is None and not holds_weights(saved):
        raise CheckpointError(
            f"{path} has no weights under {', '.join(_WEIGHTS_KEYS[:-1])} or at its top: its keys "
            f"are {some(list(map(str, saved)), 8) or 'none'}. Give the model's checkpoint."
        )
    tensors = {str(name): _lazy(value) for name, value in (saved[key] if key else saved).items()}
    elements = sum(prod(tensor.shape) for tensor in tensors.values() if tensor.dtype in HELD_AS)
    if elements > _MOST_ELEMENTS * path.stat().st_size:
        raise CheckpointError(
            f"{path} repeats its few bytes to make {elements:,} weights, so it is not opened. "
            "Save it again with a clone of each tensor."
        )
    return tensors, {str(k): _plain(v) for k, v in saved.items() if key and k != key}


def _load(path: Path) -> object:
    require("torch", f"{path} is a PyTorch file, and reading it", CheckpointError)
    import torch

    if torch.__version__ < "2.6":  # not a comparison of strings: the class knows versions
        raise CheckpointError(
            f"PyTorch {torch.__version__} cannot read {path} safely. {how_to_install('torch')}"
        )
    allowed: list[Any] = [(stand_in, name) for name, stand_in in STAND_INS.items()]
    zipped = read_bytes(path, 2) == b"PK"
    try:
        check_torch_size(path, zipped=zipped)
        with _allow_list_lock, torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Mapped, a tensor that nothing uses, such as the optimizer's, is never read.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except TooLargeError as why:
        raise CheckpointError(f"{path} {why}, so it is not opened. {_AGAIN}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(_explain(path, str(error))) from None


def _explain(path: Path, error: str) -> str:
    if culprit := re.search(r"GLOBAL (\S+)", error):
        return f"{path} holds a {culprit[1]}, which could run code, so it is not opened. {_AGAIN}"
    if "TorchScript" in error:
        return f"{path} is a TorchScript program, which Umbel does not run. {_AGAIN}"
    if cause := re.search(r"WeightsUnpickler error:\s*(.*)", error):
        return f"{path} is damaged, or is not plain tensors and values ({cause[1]}). {_AGAIN}"
    return f"{path} is cut off or damaged. If training is still writing it, try again."


def _plain(value: object) -> object:
    return vars(value) if isinstance(value, Namespace | SimpleNamespace) else value


def _lazy(tensor: "torch.Tensor") -> Tensor:
    import torch

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = tensor.detach()[start:stop]
        return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy()

    dtype = str(tensor.dtype if tensor.layout == torch.strided else tensor.layout)
    return Tensor(tuple(tensor.shape), "meta" if tensor.is_meta else dtype.split(".")[1], read)
