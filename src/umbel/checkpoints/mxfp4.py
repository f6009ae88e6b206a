"""MXFP4, as gpt-oss is published: 4-bit floats, with a power of two for every 32.

Each value is exact in bfloat16, and is widened to that as it is read.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, convert

_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # by a code's low three bits; the fourth is the sign
_EXPONENT_BIAS = 127


def widened(tensors: dict[str, Tensor], origin: Path) -> dict[str, Tensor]:
    """NAME_blocks and NAME_scales become NAME: [experts, inputs, outputs]."""
    found = dict(tensors)
    for name in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        blocks, scales = tensors[f"{name}_blocks"], tensors.get(f"{name}_scales")
        if not scales or not blocks.dtype == scales.dtype == "U8":
            continue
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
            raise CheckpointError(
                f"{name}_blocks in {origin} has the shape {blocks.shape}, which is not MXFP4 for "
                f"scales of {scales.shape}. Download the model again."
            )
        found[name] = _widened(found.pop(f"{name}_blocks"), found.pop(f"{name}_scales"))
    return found


def _widened(blocks: Tensor, scales: Tensor) -> Tensor:
    experts, outputs, groups = scales.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = scales.read(start, stop).astype(np.uint16)[..., None] << 8
        pairs: NDArray[np.uint32] = _pairs().take(rows | blocks.read(start, stop))
        return pairs.view(np.uint16).reshape(stop - start, outputs, -1).swapaxes(1, 2)

    return Tensor((experts, 32 * groups, outputs), "bfloat16", read)


@cache
def _pairs() -> NDArray[np.uint32]:
    """[scales, bytes]: the two values of a byte, of which the first is in its low bits."""
    codes, byte = np.array([*_MAGNITUDES, *(-1.0 * m for m in _MAGNITUDES)]), np.arange(256)
    values = np.stack([codes[byte & 15], codes[byte >> 4]], -1)
    return convert(np.ldexp(values, byte[:, None, None] - _EXPONENT_BIAS), "bfloat16").view("u4")
