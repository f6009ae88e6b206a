"""Bounds what `torch.load` would do with a file. `weights_only` stops code, but not this."""

import io
import mmap
import re
import zipfile
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from umbel.checkpoints.pickle_size import LONGEST_PICKLE, Outline, TooLargeError, check_size

_OLD_FORMAT_PICKLES = 5  # three of a header, the values, and the keys of their storages
_SPARE_ELEMENTS = 1 << 20  # a small tensor may well be an expanded one
_MOST_AXES = 64
_MAKES_TENSOR = re.compile(r"torch\..*\.(_rebuild_.*|Parameter)")
_ALLOCATES = re.compile(r"torch\..*(Tensor|Storage|_from_numpy)")
_STORAGES = {"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"}
_STORAGES |= {"int64": "Long", "int32": "Int", "uint8": "Byte", "bool": "Bool"}


def check_torch_size(path: Path, *, zipped: bool) -> None:
    size = path.stat().st_size
    check = partial(_check_step, size + _SPARE_ELEMENTS)
    if zipped:
        check_size(io.BytesIO(_zipped_pickle(path)), check)
        return
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(size, LONGEST_PICKLE), access=mmap.ACCESS_READ) as start,
    ):
        try:
            for _ in range(_OLD_FORMAT_PICKLES):
                check_size(start, check)
        except ValueError:
            if start.tell() == LONGEST_PICKLE:
                raise TooLargeError from None
            raise


def _zipped_pickle(path: Path) -> bytes:
    import torch

    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    if any(record.filename.endswith("/constants.pkl") for record in records):
        raise ValueError("TorchScript")
    # Its tensors could not be mapped either.
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise TooLargeError("is a compressed archive, which torch.save never writes")
    if any(
        r.file_size > LONGEST_PICKLE for r in records if not re.search(r"/data/\d+$", r.filename)
    ):
        raise TooLargeError
    with path.open("rb") as file:
        # PyTorch's own reader, since it may write no checksums.
        data: bytes = torch.PyTorchFileReader(file).get_record("data.pkl")
    return data


def _check_step(most_elements: int, instruction: str, parts: list[Any]) -> None:
    if instruction in ("REDUCE", "NEWOBJ") and not _is_bounded(parts[0], parts[1], most_elements):
        raise TooLargeError(f"makes a {_name(parts[0])} that could take any amount of memory")
    if instruction == "BINPERSID" and parts[0].parts[4] > most_elements:  # a storage's length
        raise ValueError(instruction)
    if instruction == "BUILD" and (_has_tensor(parts[0], 0) or _has_tensor(parts[1], 2)):
        raise TooLargeError("changes a tensor in a way that could take any amount of memory")


def _is_bounded(function: Any, arguments: Any, most_elements: int) -> bool:
    name = _name(function)
    if not _is_tuple(arguments) or _ALLOCATES.fullmatch(name):
        return False
    given: list[Any] = arguments.parts
    if name.endswith("._rebuild_from_type_v2"):  # it calls its first argument
        return _is_bounded(given[0], given[2], most_elements)
    if name.endswith("_from_cpu_tensor"):  # as a TPU saves one; another dtype would copy it
        return _has_dtype(given[0], _name(given[1]).removeprefix("torch."))
    if re.search(r"\._rebuild_q?tensor", name):  # with strides of 0, a few bytes are any shape
        sides = [max(side, 1) for side in given[2].parts]
        return _is_tuple(given[2]) and len(sides) <= _MOST_AXES and prod(sides) <= most_elements
    if name == "_codecs.encode":  # other codecs can double a text, again and again
        return given[1:] == ["latin1"]
    if name.endswith(".bytearray"):  # of bytes, and not of a length
        return not given or _called(given[0]) == "_codecs.encode"
    # A set or a dictionary would make an object of each of a tensor's elements.
    return bool(_MAKES_TENSOR.fullmatch(name)) or not _has_tensor(arguments, 2)


def _has_dtype(tensor: Any, dtype: str) -> bool:
    if _called(tensor) != "torch._utils._rebuild_tensor_v2":
        return False
    storage = tensor.parts[1].parts[0]
    kind = _name(storage.parts[0].parts[1]) if storage.maker == "BINPERSID" else ""
    return kind == f"torch.{_STORAGES.get(dtype)}Storage"


def _has_tensor(value: Any, depth: int) -> bool:
    """Whether it is a tensor or a storage, or has one within so many lists and tuples."""
    if not isinstance(value, Outline):
        return False
    if value.maker == "BINPERSID" or _MAKES_TENSOR.fullmatch(_called(value)):
        return True
    is_sequence = _is_tuple(value) or value.maker == "EMPTY_LIST"
    return depth > 0 and is_sequence and any(_has_tensor(part, depth - 1) for part in value.parts)


def _is_tuple(value: Any) -> bool:
    return isinstance(value, Outline) and "TUPLE" in value.maker


def _called(value: Any) -> str:
    is_call = isinstance(value, Outline) and value.maker in ("REDUCE", "NEWOBJ")
    return _name(value.parts[0]) if is_call else ""


def _name(value: Any) -> str:
    is_named = isinstance(value, Outline) and value.maker == "GLOBAL"
    return value.parts[0].replace(" ", ".") if is_named else ""
