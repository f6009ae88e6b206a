"""Weights that are read only when a back end asks, a slice at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
    dtype: str  # as stored: one of `quantised.READABLE`, if Umbel can read it
    read: Callable[[int, int], NDArray[Any]]  # rows [start, stop); in float32 if they were edited
    sliceable: bool = True  # False if a slice costs as much to read as the whole
    narrow: Callable[[int, int], "Tensor"] | None = None  # `columns`, without reading the others
    # Gives it as a torch tensor, if it is one already. A back end may use that in place of a copy.
    resident: Callable[[], Any] | None = None

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.shape[0])

    def transposed(self) -> "Tensor":
        """With its last two axes swapped."""

        def narrow(first: int, count: int) -> Tensor:
            return self.rows(first, count).transposed()

        if len(self.shape) > 2:
            swapped = self.mapped(lambda x: x.swapaxes(-1, -2))
            return _Transposed(swapped.shape, self.dtype, swapped.read, original=self)
        shape, read = self.shape[::-1], lambda a, b: self.whole().T[a:b]
        return _Transposed(shape, self.dtype, read, False, narrow, original=self)

    def rows(self, first: int, count: int) -> "Tensor":
        return Tensor(
            (count, *self.shape[1:]),
            self.dtype,
            lambda a, b: self.read(first + a, first + b),
            self.sliceable,
            lambda *which: self.columns(*which).rows(first, count),
        )

    def item(self, index: int) -> "Tensor":
        """One matrix of a stack."""

        def read(start: int, stop: int) -> NDArray[Any]:
            return self.read(index, index + 1)[0, start:stop]

        return Tensor(self.shape[1:], self.dtype, read, sliceable=False)

    def columns(self, first: int, count: int) -> "Tensor":
        """Of a matrix."""
        if self.narrow:
            return self.narrow(first, count)
        shape, which = (self.shape[0], count), slice(first, first + count)
        return Tensor(shape, self.dtype, lambda a, b: self.read(a, b)[:, which], self.sliceable)

    def take(self, rows: NDArray[np.intp]) -> "Tensor":
        """Quick if no row moves far."""

        def read(start: int, stop: int) -> NDArray[Any]:
            first, last = (
                (rows[start:stop].min(), rows[start:stop].max()) if stop > start else (0, -1)
            )
            return self.read(int(first), int(last) + 1)[rows[start:stop] - first]

        return Tensor((len(rows), *self.shape[1:]), self.dtype, read, self.sliceable)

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

        def read(start: int, stop: int) -> NDArray[Any]:
            return edit(convert(self.read(start, stop), "float32"), slice(start, stop))

        return Tensor(self.shape, self.dtype, read, self.sliceable)

    def pieces(self, elements: int) -> Iterator[tuple[int, "Tensor"]]:
        """(first row, some rows) of about that size, or all of it if it is not `sliceable`."""
        alignment = _SLICE_ALIGNMENT if len(self.shape) < 3 else 1
        step = max(elements // prod(self.shape[1:]) // alignment, 1)
        step = step * alignment if self.sliceable else self.shape[0]
        for start in range(0, self.shape[0], step):
            yield start, self.rows(start, min(step, self.shape[0] - start))

    def slices(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """(first row, rows), a few megabytes at a time."""
        return ((start, piece.whole()) for start, piece in self.pieces(_SLICE_ELEMENTS))


@dataclass(frozen=True)
class _Transposed(Tensor):
    """Transposing it again gives the original, with whatever that can do."""

    original: Tensor = field(kw_only=True)

    def transposed(self) -> Tensor:
        return self.original


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """The rows of one after those of another."""

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.concatenate([tensor.whole() for tensor in tensors])[start:stop]

    shape = sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]
    return Tensor(shape, tensors[0].dtype, read, sliceable=False)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Along a new first axis."""

    def read(start: int, stop: int) -> NDArray[Any]:
        items = [tensor.whole() for tensor in tensors[start:stop]]
        if len({item.dtype for item in items}) > 1:  # an adapter has changed only some
            items = [convert(item, "float32") for item in items]
        return np.stack(items)

    return Tensor((len(tensors), *tensors[0].shape), tensors[0].dtype, read)


# By the names of `Architecture.parameters`.
Weights: TypeAlias = Mapping[str, Tensor]
