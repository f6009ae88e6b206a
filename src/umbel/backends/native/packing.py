"""A model's weights in the forms that the kernels read."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.ops import ExpertsSpec, Linear, Parameter
from umbel.model.quantised import PACKED, as_stored
from umbel.model.weights import HELD_AS, Tensor, Weights, convert

# Threads that first touch a huge page together each clear a copy of it, so they keep far apart.
_FILL_ELEMENTS = 1 << 24
_MOST_THREADS = 16  # each holds a slice, and more would only wait for the memory


class _Fill(NamedTuple):
    """Some rows that a matrix is still to get."""

    matrix: _kernels.Matrix
    dtype: str
    first: int
    tensor: Tensor

    def run(self) -> None:
        source = as_stored(self.tensor) if self.dtype in PACKED else self.tensor
        for start, rows in source.slices():
            if self.dtype in HELD_AS or rows.dtype == np.float64:
                rows = convert(rows, self.dtype if self.dtype in HELD_AS else "float32")
            self.matrix.fill(self.first + start, np.require(rows, requirements=["C", "A"]))


class PackedWeights:
    """Its matrices are empty until `fill`."""

    def __init__(
        self, cpu: _kernels.Cpu, weights: Weights, precision_of: Callable[[Parameter], str]
    ) -> None:
        self._cpu = cpu
        self._weights = weights
        self._precision_of = precision_of
        self._matrices: dict[tuple[Parameter, ...], _kernels.Matrix] = {}
        self._fills: list[_Fill] = []
        self.bytes = 0

    def fill(self, threads: int) -> None:
        """Reads, converts and packs. Little of that holds the GIL."""
        fills, self._fills = self._fills, []
        with ThreadPoolExecutor(min(threads, _MOST_THREADS), "umbel-load") as pool:
            list(pool.map(_Fill.run, fills))  # an error or Ctrl-C cancels the rest

    def floats(self, parameter: Parameter) -> NDArray[np.float32]:
        """For gains and biases. They are few, so they keep the checkpoint's precision."""
        self.bytes += 4 * prod(parameter.shape)
        return convert(self._weights[parameter.name].whole(), "float32")

    def vector(self, parts: Sequence[Parameter]) -> list[float]:
        return [value for part in parts for value in self.floats(part).tolist()]

    def alike(self, linear: Linear) -> Iterator[Linear]:
        """Its runs of matrices that have one precision, and so can be fused."""
        first = 0
        for _, run in groupby(linear.weights, self._precision_of):
            weights = list(run)
            yield Linear(weights, linear.biases[first : first + len(weights)])
            first += len(weights)

    def matrix(self, *parts: Parameter, gated: bool = False) -> _kernels.Matrix:
        """The parts, stacked. A tied matrix is packed once."""
        if parts not in self._matrices:
            tensors = [self._weights[part.name] for part in parts]
            self._matrices[parts] = self._stack(tensors, self._precision_of(parts[0]), gated)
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

    def _each_expert(self, *parts: Parameter) -> list[_kernels.Matrix]:
        """Two parts are a gate and its other factor."""
        stacks, dtype = [self._weights[part.name] for part in parts], self._precision_of(parts[0])
        return [
            self._stack([stack.item(expert) for stack in stacks], dtype, gated=len(parts) == 2)
            for expert in range(parts[0].shape[0])
        ]

    def _stack(self, tensors: Sequence[Tensor], dtype: str, gated: bool) -> _kernels.Matrix:
        outputs, inputs = sum(tensor.shape[0] for tensor in tensors), tensors[0].shape[1]
        matrix = _kernels.Matrix(self._cpu, outputs, inputs, _kernels.Dtype[dtype], gated)
        offset = 0
        for tensor in tensors:
            for first, piece in tensor.pieces(_FILL_ELEMENTS):
                self._fills.append(_Fill(matrix, dtype, offset + first, piece))
            offset += tensor.shape[0]
        self.bytes += matrix.bytes
        return matrix
