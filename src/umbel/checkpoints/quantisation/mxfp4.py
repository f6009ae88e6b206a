"""MXFP4, as gpt-oss is published: 4-bit floats, with a power of two for every 32.

GGML's blocks have the same codes and exponents, in another order.
"""

from typing import NamedTuple

import numpy as np

from umbel.checkpoints.quantisation.bits import Bytes, Codes, put_nibbles
from umbel.checkpoints.quantisation.parts import MatrixParts, StoredMatrix
from umbel.model.quantised import PACKED, Quantised
from umbel.model.weights import Tensor

_WEIGHTS, _BYTES = PACKED["mxfp4"]


class Mxfp4(NamedTuple):
    dtype: str = "mxfp4"

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        is_codes = name.endswith("_blocks") and tensor.dtype == "U8"
        return name.removesuffix("_blocks") if is_codes else None

    def matrix(self, parts: MatrixParts) -> StoredMatrix:
        """[experts, inputs, outputs], as the unquantised model has them."""
        scales = parts.take("_scales", ["U8"], (None, None, None))
        pairs = parts.take("_blocks", ["U8"], (*scales.shape, _WEIGHTS // 2))
        experts, outputs, groups = scales.shape

        def read(start: int, stop: int) -> Bytes:
            blocks = np.empty((stop - start, outputs, groups, _BYTES), np.uint8)
            blocks[..., 0] = scales.read(start, stop)
            for expert, own in enumerate(blocks, start):
                words = pairs.item(expert).mapped(lambda x: x.reshape(len(x), 16 * groups))
                for rows, codes in Codes.along_rows(words, 4, 32 * groups).chunks(0, outputs):
                    put_nibbles(codes, own[rows].reshape(-1, _BYTES)[:, 1:])
            return blocks.reshape(stop - start, outputs, groups * _BYTES)

        blocks = Tensor((experts, outputs, groups * _BYTES), self.dtype, read)
        return StoredMatrix(Quantised.of(blocks).transposed(), {"": pairs, "_scale": scales})
