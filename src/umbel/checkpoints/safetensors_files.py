"""The tensors of a safetensors file."""

import json
import os
import weakref
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from umbel.errors import CheckpointError
from umbel.model.weights import HELD_AS, Tensor

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The others are parts of quantised weights. Floats of 8 bits are read as their bytes.
_READ_AS = HELD_AS | {"I8": np.int8, "I32": np.int32, "I64": np.int64}
_READ_AS |= dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), np.uint8)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    return _File(path).tensors()


class _File:
    """The library checks the file. Rows are then read directly: its slices read the whole tensor,
    and a memory map would count the file against the process a second time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            with safe_open(path, framework="numpy"):
                pass
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} is cut off or is not a safetensors file ({error}). "
                # In the hub's cache the path is a link, and deleting that would change nothing.
                f"Delete {path.resolve() if path.is_symlink() else 'it'}, and get it again."
            ) from None

    def tensors(self) -> dict[str, Tensor]:
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        header = json.loads(os.pread(self._descriptor, length, 8))
        header.pop("__metadata__", None)
        return {name: self._tensor(entry, 8 + length) for name, entry in header.items()}

    def _tensor(self, entry: dict[str, Any], data_start: int) -> Tensor:
        shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])

        def fill(values: NDArray[Any], element: int) -> NDArray[Any]:
            offset = data_start + entry["data_offsets"][0] + element * values.itemsize
            unread = values.reshape(-1).view(np.uint8).data
            while unread:
                count = os.preadv(self._descriptor, [unread], offset)
                if count == 0:
                    raise CheckpointError(f"{self._path} shrank as it was read. Load it again.")
                unread, offset = unread[count:], offset + count
            return values

        def read(start: int, stop: int) -> NDArray[Any]:
            rows = np.empty((stop - start, *shape[1:]), _READ_AS[dtype])
            return fill(rows, start * prod(shape[1:]))

        def narrow(first: int, count: int) -> Tensor:
            def read_part(start: int, stop: int) -> NDArray[Any]:
                rows = np.empty((stop - start, count), _READ_AS[dtype])
                for index, row in enumerate(rows, start):
                    fill(row, index * shape[1] + first)
                return rows

            return Tensor((shape[0], count), dtype, read_part)

        return Tensor(shape, dtype, read, narrow=narrow)
