"""A file in which each tensor is one run of bytes, row after row."""

import os
import weakref
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from umbel.errors import CheckpointError
from umbel.model.weights import Tensor


class TensorFile:
    """Any thread may read. A memory map would count the file against the process a second time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, os.close, self.descriptor)

    @property
    def remedy(self) -> str:
        """For damage. In the hub's cache the path is a link, and deleting that changes nothing."""
        return (
            f"Delete {self.path.resolve() if self.path.is_symlink() else 'it'}, and get it again."
        )

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: str, held_as: DTypeLike) -> Tensor:
        def read(start: int, stop: int) -> NDArray[Any]:
            rows = np.empty((stop - start, *shape[1:]), held_as)
            self._fill(rows, offset + start * prod(shape[1:]) * rows.itemsize)
            return rows

        def narrow(first: int, count: int) -> Tensor:
            def read_part(start: int, stop: int) -> NDArray[Any]:
                rows = np.empty((stop - start, count), held_as)
                for index, row in enumerate(rows, start):
                    self._fill(row, offset + (index * shape[1] + first) * rows.itemsize)
                return rows

            return Tensor((shape[0], count), dtype, read_part)

        return Tensor(shape, dtype, read, narrow=narrow)

    def _fill(self, values: NDArray[Any], offset: int) -> None:
        unread = values.reshape(-1).view(np.uint8).data
        while unread:
            count = os.preadv(self.descriptor, [unread], offset)
            if count == 0:
                raise CheckpointError(f"{self.path} shrank as it was read. Load it again.")
            unread, offset = unread[count:], offset + count
