"""Matrices of integers: a weight is (code - zero point) * scale.

GGML's blocks have 32 codes about a fixed middle, and a scale in float16. They hold such a matrix
exactly if they have room for each code less its zero point.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.quantisation.bits import Bytes, Codes, put_nibbles
from umbel.checkpoints.quantisation.groups import apply
from umbel.checkpoints.quantisation.parts import INT32, INT64, MatrixParts, StoredMatrix
from umbel.model.quantised import PACKED, Quantised
from umbel.model.weights import Tensor, convert

_BLOCK = 32
_BITS = {"q4_0": 4, "q5_0": 5, "q8_0": 8}
_MIDDLES = {"q4_0": 8, "q5_0": 16, "q8_0": 0}  # the code of a zero


@dataclass(frozen=True)
class Integers:
    codes: Codes
    bits: int
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # the same shape, in bytes; None if all are 2 ** (bits - 1)
    groups: int | NDArray[Any]  # their size, or the group of each input

    def matrix(self, dtype: str, stored: dict[str, Tensor]) -> StoredMatrix:
        if isinstance(groups := self.groups, np.ndarray):
            stored = stored | {"_groups": Tensor(groups.shape, dtype, lambda a, b: groups[a:b])}
        return StoredMatrix(self._tensor(dtype), stored)

    def _tensor(self, dtype: str) -> Tensor:
        """A `Quantised`, if blocks can hold it."""
        (outputs, inputs), sliceable = self.codes.shape, self.codes.words.sliceable
        if not (kind := self._kind_of_block()):
            # Sliced even if each slice reads all the codes: threads would each hold it in float32.
            return Tensor((outputs, inputs), dtype, self._values)
        shape = outputs, inputs // _BLOCK * PACKED[kind].bytes
        blocks = Tensor(shape, kind, lambda a, b: self._blocks(kind, a, b), sliceable)
        return Quantised.of(blocks, dtype)

    def _kind_of_block(self) -> str | None:
        if not isinstance(self.groups, int) or self.groups % _BLOCK or self.codes.shape[1] % _BLOCK:
            return None
        needed = self.bits + (self.zeros is not None)
        kind = next((kind for kind, bits in _BITS.items() if needed <= bits), None)
        return kind if kind and _is_float16(self.scales) else None

    def _zero_points(self, start: int, stop: int) -> Bytes:
        if self.zeros:
            return np.ascontiguousarray(self.zeros.read(start, stop))
        return np.full((stop - start, self.scales.shape[1]), 1 << self.bits - 1, np.uint8)

    def _values(self, start: int, stop: int) -> NDArray[np.float32]:
        scales = convert(self.scales.read(start, stop), "float32")
        zeros = self._zero_points(start, stop).astype(np.float32)
        values = np.empty((stop - start, self.codes.shape[1]), np.float32)
        for rows, codes in self.codes.chunks(start, stop):
            values[rows] = codes
            apply(np.subtract, values[rows], zeros[rows], self.groups)
            with np.errstate(all="ignore"):  # what is not finite is reported when the model runs
                apply(np.multiply, values[rows], scales[rows], self.groups)
        return values

    def _blocks(self, kind: str, start: int, stop: int) -> Bytes:
        count, size = self.codes.shape[1] // _BLOCK, PACKED[kind].bytes
        group_of_block = np.arange(count) * _BLOCK // self.groups
        scales = np.ascontiguousarray(convert(self.scales.read(start, stop), "float16"))
        shifts = np.uint8(_MIDDLES[kind]) - self._zero_points(start, stop)  # modulo 256
        blocks = np.empty((stop - start, count, size), np.uint8)
        for rows, codes in self.codes.chunks(start, stop):
            if self.zeros:
                apply(np.add, codes, shifts[rows], self.groups)
            elif shift := (_MIDDLES[kind] - (1 << self.bits - 1)) % 256:
                codes += shift
            out = blocks[rows].reshape(-1, size)
            out[:, :2].view(np.float16)[:, 0] = scales[rows].take(group_of_block, axis=1).ravel()
            _put_codes(kind, codes, out[:, 2:])
        return blocks.reshape(stop - start, count * size)


def groups_of(parts: MatrixParts, suffix: str, inputs: int, size: int, *, needed: bool) -> Any:
    """For `Integers.groups`. With activation order, a file lists the group of each input."""
    in_order = np.arange(inputs) // size
    if not parts.has(suffix) and not (needed and size < inputs):
        return size
    listed = parts.take(suffix, INT32 + INT64, (inputs,)).whole()
    if (listed == in_order).all() or (listed == -1).all():  # -1 is for a list that was never filled
        return size
    if listed.min() < 0 or listed.max() > in_order[-1]:
        raise ValueError(f"{parts.stem}{suffix} names groups outside 0 to {in_order[-1]}")
    return listed


def _is_float16(scales: Tensor) -> bool:
    if scales.dtype == "float16":
        return True
    values = convert(scales.whole(), "float64" if scales.dtype == "float64" else "float32")
    if scales.dtype == "bfloat16":  # whose 8 bits all fit in this range; conversion is slow
        sizes = np.abs(values)
        values = values[~((sizes >= 2.0**-17) & (sizes < 2.0**16))]
    return bool((convert(values, "float16") == values).all())


def _put_codes(kind: str, codes: Bytes, out: Bytes) -> None:
    """`out` is the blocks without their scales."""
    if kind == "q8_0":
        out.view(f"V{_BLOCK}")[:] = codes.reshape(-1, _BLOCK).view(f"V{_BLOCK}")
        return
    if kind == "q5_0":  # the fifth bits come first
        out[:, :4].view(np.uint32)[:, 0] = np.packbits(codes > 15, bitorder="little").view("u4")
        codes &= 15
    put_nibbles(codes, out[:, -16:])
