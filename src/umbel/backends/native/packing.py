"""Weights, packed for the kernels."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.declarations import Parameter, Precision
from umbel.model.precision import HELD_AS, convert
from umbel.model.weights import Weights


class PackedWeights:
    def __init__(self, cpu: _kernels.Cpu, weights: Weights, dtype: str) -> None:
        self._cpu = cpu
        self._weights = weights
        self._dtype = dtype
        self._matrices: dict[tuple[Parameter, ...], _kernels.Matrix] = {}

    @property
    def bytes(self) -> int:
        vectors = sum(t.shape[0] for t in self._weights.values() if len(t.shape) == 1)
        return 4 * vectors + sum(matrix.bytes for matrix in self._matrices.values())

    def floats(self, parameter: Parameter) -> NDArray[np.float32]:
        """For gains and biases. They are few, so they keep the checkpoint's precision."""
        return convert(self._weights[parameter.name].whole(), "float32")

    def vector(self, parts: Sequence[Parameter]) -> list[float]:
        return [value for part in parts for value in self.floats(part).tolist()]

    def matrix(self, *parts: Parameter, gated: bool = False) -> _kernels.Matrix:
        """The parts, stacked. A tied matrix is packed once."""
        if parts not in self._matrices:
            dtype = self._dtype
            if dtype not in HELD_AS:
                dtype = max(dtype, *(part.least for part in parts), key=get_args(Precision).index)
            outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
            matrix = _kernels.Matrix(self._cpu, outputs, inputs, _kernels.Dtype[dtype], gated)
            offset = 0
            for part in parts:
                for start, rows in self._weights[part.name].slices():
                    matrix.fill(offset + start, _handed_over(rows, dtype))
                offset += part.shape[0]
            self._matrices[parts] = matrix
        return self._matrices[parts]


def _handed_over(rows: NDArray[Any], dtype: str) -> NDArray[Any]:
    rows = np.require(
        convert(rows, dtype if dtype in HELD_AS else "float32"), requirements=["C", "A"]
    )
    return rows.view(np.uint16) if rows.itemsize == 2 else rows


def cache_dtype(dtype: str) -> _kernels.Dtype:
    """float16 weights are computed in float32."""
    return _kernels.Dtype.float32 if dtype in ("float32", "float16") else _kernels.Dtype.bfloat16
