"""Named weights, packed for the kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.architecture import PositionBias
from umbel.model.precision import convert
from umbel.model.weights import Weights


class PackedWeights:
    def __init__(self, cpu: _kernels.Cpu, weights: Weights, dtype: str) -> None:
        self._cpu = cpu
        self._weights = weights
        self._dtype = dtype
        self._matrices: dict[tuple[str, ...], _kernels.Matrix] = {}

    @property
    def bytes(self) -> int:
        size = 2 if self._dtype == "bfloat16" else 4
        return size * sum(int(np.prod(tensor.shape)) for tensor in self._weights.values())

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights[name].shape

    def vector(self, name: str) -> list[float]:
        """Gains and biases are few, so they keep the checkpoint's precision."""
        values: list[float] = convert(self._weights[name].whole(), "float32").tolist()
        return values

    def bias(self, *names: str) -> list[float] | None:
        """The biases of the named layers, end to end."""
        if not any(f"{name}.bias" in self._weights for name in names):
            return None
        values = []
        for name in names:
            has_bias = f"{name}.bias" in self._weights
            values += self.vector(f"{name}.bias") if has_bias else [0.0] * self.shape(name)[0]
        return values

    def position_bias(self, bias: PositionBias) -> list[list[float]]:
        """[heads][distances]"""
        table = convert(self._weights[bias.table].whole(), "float32")
        by_head: list[list[float]] = table[list(bias.buckets)].T.tolist()
        return by_head

    def matrix(self, *names: str) -> _kernels.Matrix:
        """The named matrices, stacked. A tied one is packed once."""
        if names not in self._matrices:
            outputs = sum(self.shape(name)[0] for name in names)
            inputs = self.shape(names[0])[1]
            matrix = _kernels.Matrix(self._cpu, outputs, inputs, storage_dtype(self._dtype))
            offset = 0
            for name in names:
                for start, rows in self._weights[name].slices():
                    matrix.fill(offset + start, self._convert(rows))
                offset += self.shape(name)[0]
            self._matrices[names] = matrix
        return self._matrices[names]

    def _convert(self, rows: NDArray[Any]) -> NDArray[Any]:
        rounded = convert(rows, self._dtype)
        return np.ascontiguousarray(convert(rounded, storage_dtype(self._dtype).name))


def storage_dtype(dtype: str) -> _kernels.Dtype:
    """float16 weights are stored, and computed, in float32."""
    return _kernels.Dtype.bfloat16 if dtype == "bfloat16" else _kernels.Dtype.float32
