"""Weights that a file keeps in blocks of a few bits each. They read as float32.

The blocks are GGML's, whatever the file. Whatever moves only whole rows keeps them, so that a back
end can take the file's own values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.model.weights import HELD_AS, Tensor, stacked


class BlockSize(NamedTuple):
    weights: int
    bytes: int


# The native back end multiplies these as they are.
PACKED = {
    "q4_0": BlockSize(32, 18),
    "q5_0": BlockSize(32, 22),
    "q5_1": BlockSize(32, 24),
    "q8_0": BlockSize(32, 34),
    "mxfp4": BlockSize(32, 17),
    "q4_k": BlockSize(256, 144),
    "q5_k": BlockSize(256, 176),
    "q6_k": BlockSize(256, 210),
}
BLOCKS = PACKED | {
    "q4_1": BlockSize(32, 20),
    "q2_k": BlockSize(256, 84),
    "q3_k": BlockSize(256, 110),
    "iq1_s": BlockSize(256, 50),
    "iq1_m": BlockSize(256, 56),
    "iq2_xxs": BlockSize(256, 66),
    "iq2_xs": BlockSize(256, 74),
    "iq2_s": BlockSize(256, 82),
    "iq3_xxs": BlockSize(256, 98),
    "iq3_s": BlockSize(256, 110),
    "iq4_nl": BlockSize(32, 18),
    "iq4_xs": BlockSize(256, 136),
    "tq1_0": BlockSize(256, 54),
    "tq2_0": BlockSize(256, 66),
    "nvfp4": BlockSize(64, 36),
}
QUANTISED = frozenset({*BLOCKS, "fp8", "awq", "gptq", "compressed-tensors"})
READABLE = frozenset({*HELD_AS, *QUANTISED})


@dataclass(frozen=True)
class Quantised(Tensor):
    # Bytes, in the same shape but for the last axis. Its dtype is a key of `BLOCKS`.
    blocks: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, blocks: Tensor, dtype: str | None = None) -> "Quantised":
        """`dtype` is what the file calls it, if that is not the blocks' name."""
        size, (*leading, length) = BLOCKS[blocks.dtype], blocks.shape
        shape = *leading, length // size.bytes * size.weights

        def read(start: int, stop: int) -> NDArray[np.float32]:
            if not leading:
                return _dequantised(blocks.whole(), blocks.dtype)[start:stop]
            if start == stop:  # which the gguf package cannot reshape
                return np.empty((0, *shape[1:]), np.float32)
            return _dequantised(blocks.read(start, stop), blocks.dtype)

        # Sliced even if each slice reads all the blocks, since the floats are many times as large.
        return cls(shape, dtype or blocks.dtype, read, blocks=blocks)

    def rows(self, first: int, count: int) -> Tensor:
        return self._moved(lambda tensor: tensor.rows(first, count))

    def take(self, rows: NDArray[np.intp]) -> Tensor:
        return self._moved(lambda tensor: tensor.take(rows))

    def item(self, index: int) -> Tensor:
        return self._moved(lambda tensor: tensor.item(index))

    def mapped(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Tensor:
        columns = np.arange(self.shape[-1])
        changed = change(np.broadcast_to(columns, (1, *self.shape[1:])))
        keeps_rows = changed.shape[-1] == len(columns) and (changed == columns).all()
        if len(self.shape) < 3 or not keeps_rows:
            return super().mapped(change)
        return self._moved(lambda tensor: tensor.mapped(change))

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        if len(self.shape) == 1:  # whose rows are single weights
            return move(Tensor(self.shape, self.dtype, self.read))
        return Quantised.of(move(self.blocks), self.dtype)


def as_stored(tensor: Tensor) -> Tensor:
    """To compare or to hash it without dequantising."""
    return tensor.blocks if isinstance(tensor, Quantised) else tensor


def stacked_as_stored(tensors: Sequence[Tensor]) -> Tensor:
    """`stacked`, which keeps the blocks if all have the same kind."""
    blocks = [tensor.blocks for tensor in tensors if isinstance(tensor, Quantised)]
    if len(blocks) == len(tensors) and len({each.dtype for each in blocks}) == 1:
        return Quantised.of(stacked(blocks), tensors[0].dtype)
    return stacked(tensors)


def _dequantised(blocks: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    import gguf  # a model that runs on its blocks does not pay for the import

    with np.errstate(all="ignore"):  # a weight that is not finite is reported when the model runs
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype.upper()])
    return np.asarray(values, np.float32)
