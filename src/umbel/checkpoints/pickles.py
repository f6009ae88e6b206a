"""What a pickle may name. None of it can reach a file, a process or other code."""

import io
import pickle
import re
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from umbel.checkpoints.files import read_bytes
from umbel.checkpoints.pickle_size import LONGEST_PICKLE, TooLargeError, check_size
from umbel.errors import CheckpointError


class _Unused:
    """In place of a value that Umbel has no use for, such as a random generator's state."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, _: object) -> None:
        pass


def _unused(*arguments: object) -> _Unused:
    return _Unused(*arguments)


def _scalar(dtype: _Unused, data: bytes) -> object:
    code = str(dtype.arguments[0])
    return np.frombuffer(data, code).item() if re.fullmatch("[biuf][1248]", code) else _Unused()


def _path(*parts: str) -> str:
    return "/".join(parts).replace("//", "/")


def _dictionary(*_: object) -> dict[Any, Any]:
    return {}


def _list(*_: object) -> list[Any]:
    return []


def _latin1(text: str, _: str) -> bytes:
    """Protocol 2 spells bytes as a call of a codec."""
    return text.encode("latin-1")


_NUMPY = "numpy.core.multiarray", "numpy._core.multiarray"
_TIMES = "date", "datetime", "time", "timedelta", "timezone"
_BUILTINS = "bytes", "dict", "float", "frozenset", "int", "list", "range"
_PATHS = "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath", "Path"

# Beside tensors and plain data, the harmless things that training scripts save.
STAND_INS: dict[str, Any] = {
    "argparse.Namespace": Namespace,
    "types.SimpleNamespace": SimpleNamespace,
    **{f"{module}.{kind}": _path for module in ("pathlib", "pathlib._local") for kind in _PATHS},
    **{f"{module}.scalar": _scalar for module in _NUMPY},
    **{f"{module}._reconstruct": _unused for module in _NUMPY},
    **dict.fromkeys(("numpy.dtype", "numpy.ndarray"), _Unused),
    **{f"datetime.{kind}": _Unused for kind in _TIMES},
    "torch.torch_version.TorchVersion": _Unused,
    "collections.defaultdict": _dictionary,
    "collections.deque": _list,
    **{f"builtins.{kind}": _Unused for kind in _BUILTINS},
}

_PLAIN_DATA: dict[str, Any] = {
    "_codecs.encode": _latin1,
    "collections.OrderedDict": _dictionary,
    "collections.defaultdict": _dictionary,
    **{f"{module}.scalar": _scalar for module in _NUMPY},
    "numpy.dtype": _Unused,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PLAIN_DATA:
            raise CheckpointError(f"{module}.{name}")
        allowed = _PLAIN_DATA[f"{module}.{name}"]
        # A fresh function, since a pickle can set attributes on whatever it is handed.
        return lambda *arguments: allowed(*arguments)


def is_pickle(path: Path) -> bool:
    return read_bytes(path, 1) == b"\x80" or path.suffix in (".pkl", ".pickle")


def read_plain_pickle(path: Path) -> Any:
    """Numbers, text, bytes, and lists and dictionaries of them."""
    data = read_bytes(path, min(path.stat().st_size, LONGEST_PICKLE + 1))
    try:
        if len(data) > LONGEST_PICKLE:
            raise TooLargeError
        check_size(io.BytesIO(data))
        return _PlainUnpickler(io.BytesIO(data)).load()
    except TooLargeError as why:
        raise CheckpointError(
            f"{path} {why}, so it is not opened. Save it again with only the tokenizer's tables."
        ) from None
    except CheckpointError as culprit:
        raise CheckpointError(
            f"{path} holds a {culprit}, which could run code, so it is not opened. "
            "Save it again with only dictionaries, lists, numbers, text and bytes."
        ) from None
    except Exception:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path} is cut off or is not a pickle. Get it again.") from None
