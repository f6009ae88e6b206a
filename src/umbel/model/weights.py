"""Weights that are read only when a back end asks, a slice at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

from numpy.typing import NDArray

_SLICE_ELEMENTS = 1 << 21
_SLICE_ALIGNMENT = 64  # rows; slices then end where packed panels do


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str  # a key of `precision.HELD_AS`, if Umbel can read it
    read: Callable[[int, int], NDArray[Any]]  # rows [start, stop)
    sliceable: bool = True  # False if a slice costs as much to read as the whole

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.shape[0])

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], self.dtype, lambda a, b: self.whole().T[a:b], False)

    def part(self, index: int, parts: int) -> "Tensor":
        """One of `parts` equal ranges of rows."""
        rows = self.shape[0] // parts
        first = index * rows
        return replace(
            self, shape=(rows, *self.shape[1:]), read=lambda a, b: self.read(first + a, first + b)
        )

    def slices(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """(first row, rows), a few megabytes at a time."""
        step = max(_SLICE_ELEMENTS // prod(self.shape[1:]) // _SLICE_ALIGNMENT, 1)
        step = step * _SLICE_ALIGNMENT if self.sliceable else self.shape[0]
        for start in range(0, self.shape[0], step):
            yield start, self.read(start, min(start + step, self.shape[0]))


# By the names of `Architecture.tensor_shapes`.
Weights: TypeAlias = Mapping[str, Tensor]
