"""Floats of 8 bits (e4m3), with a scale for each tile. No block holds them."""

from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.quantisation.groups import CHUNK, ScaleTile, apply
from umbel.checkpoints.quantisation.parts import MatrixParts, StoredMatrix
from umbel.model.weights import Tensor, convert, stacked

E4M3 = ("F8_E4M3",)


class Fp8(NamedTuple):
    tile: ScaleTile
    dtype: str = "fp8"

    def stem_of(self, name: str, tensor: Tensor) -> str | None:
        is_part = name.endswith(("_zero_point", "_scale"))
        return name if tensor.dtype in E4M3 and not is_part else None

    def matrix(self, parts: MatrixParts) -> StoredMatrix:
        codes = parts.take("", E4M3, (None, None), (None, None, None))
        *experts, outputs, inputs = codes.shape
        suffix = "_scale" if parts.has("_scale") else "_scale_inv"  # both are factors
        scales = parts.scales(suffix, (*experts, *self.tile.counts(outputs, inputs)))
        if parts.has("_zero_point"):  # old versions of compressed-tensors saved zeros
            zeros = parts.grid("_zero_point", E4M3, scales.shape)
            if (zeros.whole() & 0x7F).any():
                raise ValueError(f"{parts.stem}_zero_point is not zero")
        if experts:
            each = range(experts[0])
            weights = stacked([self._scaled(codes.item(i), scales.item(i)) for i in each])
        else:
            weights = self._scaled(codes, scales)
        return StoredMatrix(weights, {"": codes, "_scale": scales})

    def _scaled(self, codes: Tensor, grid: Tensor) -> Tensor:
        outputs, inputs = codes.shape
        scales, step = self.tile.for_each_row(grid, outputs), ceil(CHUNK / inputs)

        def read(start: int, stop: int) -> NDArray[np.float32]:
            data, factors = codes.read(start, stop), convert(scales.read(start, stop), "float32")
            values = np.empty(data.shape, np.float32)
            for row in range(0, len(data), step):
                rows = slice(row, row + step)
                _values().take(data[rows], out=values[rows], mode="wrap")  # "raise" makes a copy
                with np.errstate(all="ignore"):  # what is not finite is reported later
                    apply(np.multiply, values[rows], factors[rows], self.tile.inputs or inputs)
            return values

        return Tensor(codes.shape, self.dtype, read, codes.sliceable)


@cache
def _values() -> NDArray[np.float32]:
    """By byte: a sign, 4 bits of exponent and 3 of fraction. There is no infinity."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
