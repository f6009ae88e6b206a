"""The tensors that make up one quantised matrix, each checked as it is asked for."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from umbel.model.weights import HELD_AS, Tensor

# As safetensors and as PyTorch call them.
INT8, INT32, INT64 = ("I8", "int8"), ("I32", "int32"), ("I64", "int64")
_POWERS_OF_TWO, _EXPONENT_BIAS = ("F8_E8M0", "U8"), 127


class StoredMatrix(NamedTuple):
    weights: Tensor  # [outputs, inputs], or a stack of such
    # What it is made of, by a suffix of its name. The codes have none. Quick to read and to hash.
    stored: dict[str, Tensor]


class MatrixParts:
    """Those whose names start with `stem`. Raises ValueError for one that is missing or wrong."""

    def __init__(self, tensors: Mapping[str, Tensor], stem: str) -> None:
        self._tensors = tensors
        self.stem = stem
        self.taken: set[str] = set()

    def has(self, suffix: str, dtypes: Collection[str] | None = None) -> bool:
        tensor = self._tensors.get(self.stem + suffix)
        return tensor is not None and (dtypes is None or tensor.dtype in dtypes)

    def take(self, suffix: str, dtypes: Collection[str], *shapes: tuple[int | None, ...]) -> Tensor:
        """It must have one of the shapes, in which None stands for any size but 0."""
        if (tensor := self._tensors.get(name := self.stem + suffix)) is None:
            raise ValueError(f"they lack {name}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has the type {tensor.dtype}, not {next(iter(dtypes))}")
        if not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = str(shapes[0]).replace("None", "any")
            raise ValueError(f"{name} has the shape {tensor.shape}, not {wanted}")
        self.taken.add(name)
        return tensor

    def grid(self, suffix: str, dtypes: Collection[str], shape: tuple[int, ...]) -> Tensor:
        """In this shape, whose last axes a file may leave off if they are 1."""
        shorter = [shape[:axes] for axes in range(len(shape)) if max(shape[axes:]) == 1]
        given = self.take(suffix, dtypes, shape, *shorter)
        return Tensor(shape, given.dtype, lambda a, b: given.read(a, b).reshape(b - a, *shape[1:]))

    def scales(self, suffix: str, shape: tuple[int, ...]) -> Tensor:
        grid = self.grid(suffix, (*HELD_AS, *_POWERS_OF_TWO), shape)
        if grid.dtype not in _POWERS_OF_TWO:
            return grid

        def read(start: int, stop: int) -> NDArray[Any]:
            return np.ldexp(1.0, grid.read(start, stop).astype(np.int32) - _EXPONENT_BIAS)

        return Tensor(shape, "float64", read)


class Format(Protocol):
    """One way to store a matrix."""

    @property
    def dtype(self) -> str: ...

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        """How the names of a matrix's parts start, if this tensor is its codes."""

    def matrix(self, parts: MatrixParts) -> StoredMatrix: ...


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    if len(shape) != len(wanted) or 0 in shape:
        return False
    return all(size in (None, given) for given, size in zip(shape, wanted, strict=True))
