"""Matrices of GGML's blocks, with every bit random but those that keep the scales modest."""

import gguf
import numpy as np

from tests.support.rig import tensor_of
from umbel.model.quantised import Quantised

# Where a block has its float16s, and about the most that their integers multiply them by.
_HALVES = {
    "q4_0": ([0], 8),
    "q5_0": ([0], 16),
    "q5_1": ([0, 2], 32),
    "q8_0": ([0], 128),
    "q4_k": ([0, 2], 500),
    "q5_k": ([0, 2], 1000),
    "q6_k": ([208], 4000),
    "q2_k": ([80, 82], 30),
}


def kind_of(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def random_blocks(dtype, shape, rng, size=1.0):
    """Bytes for weights of this shape, of which the larger are about `size`."""
    weights, length = gguf.GGML_QUANT_SIZES[kind_of(dtype)]
    blocks = rng.integers(256, size=(np.prod(shape) // weights, length), dtype=np.uint8)
    if dtype == "mxfp4":
        blocks[:, 0] = np.log2(size) + rng.integers(123, 126, len(blocks))
    else:
        places, most = _HALVES[dtype]
        for at in places:
            scales = rng.uniform(-1, 1, (len(blocks), 1)) * size / most
            blocks[:, at : at + 2] = np.float16(scales).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def quantised(dtype, blocks):
    return Quantised.of(tensor_of(blocks, dtype))


def values_of(dtype, blocks):
    return gguf.dequantize(blocks, kind_of(dtype))
