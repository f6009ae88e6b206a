"""The integers of compressed-tensors: packed along each row, or a signed byte for each."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.quantisation.bits import Bytes, Codes, unpacked
from umbel.checkpoints.quantisation.groups import ScaleTile
from umbel.checkpoints.quantisation.integers import Integers, groups_of
from umbel.checkpoints.quantisation.parts import INT8, INT32, INT64, MatrixParts, StoredMatrix
from umbel.model.weights import Tensor


class Compressed(NamedTuple):
    bits: int
    tile: ScaleTile
    symmetric: bool
    activation_order: bool
    dtype: str = "compressed-tensors"

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        if name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype in INT8):
            return name.removesuffix("_packed")
        return None

    def matrix(self, parts: MatrixParts) -> StoredMatrix:
        codes, bits = self._codes(parts)
        outputs, inputs = codes.shape
        counts = self.tile.counts(outputs, inputs)
        stored = {"": codes.words, "_scale": parts.scales("_scale", counts)}
        scales, zeros = self.tile.for_each_row(stored["_scale"], outputs), None
        if not self.symmetric or parts.has("_zero_point"):  # old versions saved them even so
            stored["_zero"] = _zeros(parts, bits, counts)
            if not self.symmetric or (stored["_zero"].whole() != 1 << bits - 1).any():
                zeros = self.tile.for_each_row(stored["_zero"], outputs)
        size = min(self.tile.inputs or inputs, inputs)
        groups = groups_of(parts, "_g_idx", inputs, size, needed=self.activation_order)
        return Integers(codes, bits, scales, zeros, groups).matrix(self.dtype, stored)

    def _codes(self, parts: MatrixParts) -> tuple[Codes, int]:
        """And the bits that each has."""
        if not parts.has("_packed"):
            signed = parts.take("", INT8, (None, None))
            return Codes((signed.shape[0], signed.shape[1]), signed, _unsigned), 8
        outputs, inputs = parts.take("_shape", INT64 + INT32, (2,)).whole().tolist()
        words = parts.take("_packed", INT32, (outputs, -(-inputs * self.bits // 32)))
        return Codes.along_rows(words, self.bits, inputs), self.bits


def _zeros(parts: MatrixParts, bits: int, counts: tuple[int, int]) -> Tensor:
    if parts.has("_zero_point", INT8):
        signed, middle = parts.grid("_zero_point", INT8, counts), np.uint8(1 << bits - 1)
        limit = (1 << bits) - 1
        if (signed.whole().view(np.uint8) + middle).max() > limit:
            raise ValueError(f"{parts.stem}_zero_point has values of over {bits} bits")
        return Tensor(counts, "U8", lambda a, b: signed.read(a, b).view(np.uint8) + middle)
    rows, groups = counts  # packed along each column
    words = parts.take("_zero_point", INT32, (ceil(rows * bits / 32), groups))
    return Tensor(counts, "U8", lambda a, b: unpacked(words.whole().T, bits, rows).T[a:b])


def _unsigned(signed: NDArray[Any]) -> Bytes:
    return np.bitwise_xor(signed.view(np.uint8), np.uint8(0x80), order="C")
