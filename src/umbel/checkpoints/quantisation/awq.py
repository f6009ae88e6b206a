"""AWQ's gemm packing. A word has 4 bits for each of eight neighbouring outputs."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.quantisation.bits import Bytes, Codes, transposed
from umbel.checkpoints.quantisation.integers import Integers
from umbel.checkpoints.quantisation.parts import INT32, MatrixParts, StoredMatrix
from umbel.model.weights import Tensor

_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28  # of each output in a word: the even ones come first
_MIDDLES = 0x88888888


class Awq(NamedTuple):
    group_size: int | None  # None for the whole row
    dtype: str = "awq"

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        return name.removesuffix("qweight") if name.endswith(".qweight") else None

    def matrix(self, parts: MatrixParts) -> StoredMatrix:
        words = parts.take("qweight", INT32, (None, None))  # [inputs, outputs / 8]
        inputs, outputs = words.shape[0], 8 * words.shape[1]
        size = min(self.group_size or inputs, inputs)
        count = ceil(inputs / size)
        scales = parts.scales("scales", (count, outputs))
        packed = parts.take("qzeros", INT32, (count, outputs // 8))
        zeros = None
        if (packed.whole().view(np.uint32) != _MIDDLES).any():
            zeros = Tensor((outputs, count), "U8", lambda a, b: _unpacked(packed.whole().T)[a:b])
        codes = Codes((outputs, inputs), transposed(words), _unpacked, together=8)
        integers = Integers(codes, 4, scales.transposed(), zeros, size)
        return integers.matrix(self.dtype, {"": words, "_scale": scales, "_zero": packed})


def _unpacked(words: NDArray[Any]) -> Bytes:
    """[outputs / 8, inputs] becomes [outputs, inputs]."""
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for output in 0, 1, 4, 5:  # a byte has this output and the next but one
        codes[:, output] = words >> _SHIFTS[output]
        np.right_shift(codes[:, output], 4, out=codes[:, output + 2])
    codes &= 15
    return codes.reshape(-1, words.shape[1])
