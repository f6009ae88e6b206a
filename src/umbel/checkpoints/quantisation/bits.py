"""Moves codes of a few bits between layouts, a word at a time. The first code is always lowest."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.quantisation.groups import CHUNK
from umbel.model.weights import Tensor

Bytes: TypeAlias = NDArray[np.uint8]

_BAND = 64  # rows that are transposed at once: all of their cache lines are then used


class Codes(NamedTuple):
    """A matrix of unsigned integers."""

    shape: tuple[int, int]  # [outputs, inputs]
    words: Tensor  # each row holds `together` outputs
    unpack: Callable[[NDArray[Any]], Bytes]  # rows of words become a new array, a byte for a code
    together: int = 1

    @classmethod
    def along_rows(cls, words: Tensor, bits: int, inputs: int) -> "Codes":
        return cls((words.shape[0], inputs), words, lambda rows: unpacked(rows, bits, inputs))

    def chunks(self, start: int, stop: int) -> Iterator[tuple[slice, Bytes]]:
        """These outputs' codes, a few at a time, and their place among them."""
        first = start // self.together
        words = self.words.read(first, ceil(stop / self.together))
        step = ceil(CHUNK / (self.together * self.shape[1]))
        for index in range(0, len(words), step):
            row = (first + index) * self.together - start
            codes = self.unpack(words[index : index + step])[max(-row, 0) : stop - start - row]
            yield slice(max(row, 0), max(row, 0) + len(codes)), codes


def unpacked(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The first `count` codes of each row, in a new array."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count].copy()
    if bits == 4:
        wide: NDArray[Any] = data.astype(np.uint16)
        wide |= wide << 4
        wide &= 0x0F0F
    else:  # eight codes fill `bits` bytes; they move apart by fours, by twos and by ones
        eights = ceil(data.shape[1] / bits)
        data = np.pad(data, ((0, 0), (0, eights * bits - data.shape[1] + 8)))
        strides = data.strides[0], bits
        wide = np.ndarray((len(data), eights), np.uint64, data, strides=strides)
        for codes, ones in (4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001):
            mask = np.uint64(((1 << codes * bits) - 1) * ones)
            wide = wide & mask | (wide >> codes * bits & mask) << 8 * codes
    return np.ascontiguousarray(wide.view(np.uint8)[:, :count])


def transposed(matrix: Tensor) -> Tensor:
    """For words. Unlike `Tensor.transposed`, it gives contiguous rows, with no second copy."""
    height, width = matrix.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        result = np.empty((stop - start, height), np.int32)
        # Padded, since rows that lie a power of two apart evict each other from the cache.
        band = np.empty((_BAND, stop - start + 16), np.int32)[:, :-16]
        for row in range(0, height, _BAND):
            count = min(_BAND, height - row)
            band[:count] = matrix.read(row, row + count)[:, start:stop]
            result[:, row : row + count] = band[:count].T
        return result

    return Tensor((width, height), matrix.dtype, read, sliceable=False)


def put_nibbles(codes: Bytes, out: Bytes) -> None:
    """GGML's order: byte j of `out` [blocks, 16] has a block's codes j and j + 16."""
    words, halves = codes.reshape(-1, 32).view(np.uint64), out.view(np.uint64)
    for half in 0, 1:
        halves[:, half] = words[:, half + 2] << 4 | words[:, half]
