"""A model's weights in the forms that the kernels read."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.ops import ExpertsSpec, Parameter
from umbel.model.weights import HELD_AS, Weights, convert


class PackedWeights:
    def __init__(self, cpu: _kernels.Cpu, weights: Weights, dtype: str) -> None:
        self._cpu = cpu
        self._weights = weights
        self._dtype = dtype
        self._matrices: dict[tuple[Parameter, ...], _kernels.Matrix] = {}
        self.bytes = 0

    def floats(self, parameter: Parameter) -> NDArray[np.float32]:
        """For gains and biases. They are few, so they keep the checkpoint's precision."""
        self.bytes += 4 * prod(parameter.shape)
        return convert(self._weights[parameter.name].whole(), "float32")

    def vector(self, parts: Sequence[Parameter]) -> list[float]:
        return [value for part in parts for value in self.floats(part).tolist()]

    def matrix(self, *parts: Parameter, gated: bool = False) -> _kernels.Matrix:
        """The parts, stacked. A tied matrix is packed once."""
        if parts not in self._matrices:
            dtype = parts[0].precision_in(self._dtype)  # fused matrices declare the same
            outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
            matrix = _kernels.Matrix(self._cpu, outputs, inputs, _kernels.Dtype[dtype], gated)
            offset = 0
            for part in parts:
                for start, rows in self._weights[part.name].slices():
                    matrix.fill(offset + start, _handed_over(rows, dtype))
                offset += part.shape[0]
            self._matrices[parts] = matrix
            self.bytes += matrix.bytes
        return self._matrices[parts]

    def experts(self, spec: ExpertsSpec) -> _kernels.NativeExperts:
        count, activation = spec.down.shape[0], _kernels.NativeActivation[spec.activation]
        layer = _kernels.NativeExperts(activation, spec.top_k, spec.renormalise)
        scales = self.vector([spec.scales]) if spec.scales else [1.0] * count
        up_biases, down_biases = (
            np.hstack([np.empty((count, 0)), *map(self.floats, parts)]).tolist()
            for parts in (spec.up_biases, [spec.down_bias] if spec.down_bias else [])
        )
        ups, downs = self._each_expert(*spec.ups), self._each_expert(spec.down)
        for expert in zip(ups, up_biases, downs, down_biases, scales, strict=True):
            layer.add(*expert)
        return layer

    def _each_expert(self, *parts: Parameter) -> Iterator[_kernels.Matrix]:
        """Two parts are a gate and its other factor."""
        dtype, (count, outputs, inputs) = parts[0].precision_in(self._dtype), parts[0].shape
        for expert in range(count):
            shape, gated = (len(parts) * outputs, inputs), len(parts) == 2
            matrix = _kernels.Matrix(self._cpu, *shape, _kernels.Dtype[dtype], gated)
            for index, part in enumerate(parts):
                rows = self._weights[part.name].read(expert, expert + 1)[0]
                matrix.fill(index * outputs, _handed_over(rows, dtype))
            self.bytes += matrix.bytes
            yield matrix


def _handed_over(rows: NDArray[Any], dtype: str) -> NDArray[Any]:
    rows = convert(rows, dtype if dtype in HELD_AS else "float32")
    rows = np.require(rows, requirements=["C", "A"])
    return rows.view(np.uint16) if rows.itemsize == 2 else rows
