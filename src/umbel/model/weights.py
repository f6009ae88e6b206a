"""Weights that are read only when a back end asks, a slice at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

HELD_AS: dict[str, type[np.generic]] = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
}
_SLICE_ELEMENTS = 1 << 21
_SLICE_ALIGNMENT = 64  # rows; slices then end where packed panels do


def convert(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """`values` in another precision, rounded to nearest with ties to even."""
    if values.dtype == HELD_AS[dtype]:
        return values
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):  # an infinite weight is reported when the model runs
            return values.astype(dtype, copy=False)
    bits = convert(values, "float32").view(np.uint32)
    rounded = bits >> 16 & 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    rounded[np.isnan(values)] = 0x7FC0
    return rounded.astype(np.uint16)


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str  # as stored: a key of `precision.HELD_AS`, if Umbel can read it
    read: Callable[[int, int], NDArray[Any]]  # rows [start, stop); in float32 if they were edited
    sliceable: bool = True  # False if a slice costs as much to read as the whole
    narrow: Callable[[int, int], "Tensor"] | None = None  # `columns`, without reading the others
    # Gives it as a torch tensor, if it is one already. A back end may use that in place of a copy.
    resident: Callable[[], Any] | None = None

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.shape[0])

    def transposed(self) -> "Tensor":
        def narrow(first: int, count: int) -> Tensor:
            return self.rows(first, count).transposed()

        return Tensor(self.shape[::-1], self.dtype, lambda a, b: self.whole().T[a:b], False, narrow)

    def rows(self, first: int, count: int) -> "Tensor":
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            read=lambda a, b: self.read(first + a, first + b),
            narrow=lambda *which: self.columns(*which).rows(first, count),
        )

    def columns(self, first: int, count: int) -> "Tensor":
        """Of a matrix."""
        if self.narrow:
            return self.narrow(first, count)
        shape, which = (self.shape[0], count), slice(first, first + count)
        return Tensor(shape, self.dtype, lambda a, b: self.read(a, b)[:, which], self.sliceable)

    def take(self, rows: NDArray[np.intp]) -> "Tensor":
        shape = (len(rows), *self.shape[1:])
        return Tensor(shape, self.dtype, lambda a, b: self.whole()[rows[a:b]], False)

    def mapped(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Tensor":
        """`change` moves or picks elements along the axes after the first."""
        shape = change(np.empty((0, *self.shape[1:]), np.uint8)).shape[1:]
        return Tensor((self.shape[0], *shape), self.dtype, lambda a, b: change(self.read(a, b)))

    def cut(self, axis: int, first: int, count: int) -> "Tensor":
        if axis == 0 or len(self.shape) == 2:
            return (self.columns if axis else self.rows)(first, count)
        return self.mapped(lambda x: x[(slice(None),) * axis + (slice(first, first + count),)])

    def edited(self, edit: Callable[[NDArray[np.float32], slice], NDArray[Any]]) -> "Tensor":
        """`edit` gets some rows in float32, and which they are."""
        return replace(
            self,
            read=lambda a, b: edit(convert(self.read(a, b), "float32"), slice(a, b)),
            narrow=None,
        )

    def slices(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """(first row, rows), a few megabytes at a time."""
        alignment = _SLICE_ALIGNMENT if len(self.shape) < 3 else 1
        step = max(_SLICE_ELEMENTS // prod(self.shape[1:]) // alignment, 1)
        step = step * alignment if self.sliceable else self.shape[0]
        for start in range(0, self.shape[0], step):
            yield start, self.read(start, min(start + step, self.shape[0]))


# By the names of `Architecture.parameters`.
Weights: TypeAlias = Mapping[str, Tensor]
