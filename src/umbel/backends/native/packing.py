"""A model's weights in the forms that the kernels read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from math import prod
from threading import Thread
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.ops import ExpertsSpec, Linear, Parameter
from umbel.model.quantised import PACKED, as_stored
from umbel.model.weights import HELD_AS, Tensor, Weights, convert

# Threads that first touch a huge page together each clear a copy of it, so they keep far apart.
_FILL_ELEMENTS = 1 << 24
_MOST_THREADS = 16  # each holds a slice, and more would only wait for the memory

_Fill: TypeAlias = Callable[[], None]


class PackedWeights:
    """Its matrices are empty until `fill`."""

    def __init__(
        self, cpu: _kernels.Cpu, weights: Weights, precision_of: Callable[[Parameter], str]
    ) -> None:
        self._cpu = cpu
        self._weights = weights
        self._precision_of = precision_of
        self.matrices: dict[tuple[Parameter, ...], _kernels.Matrix] = {}
        self._fills: list[_Fill] = []
        self._whole_fills: list[_Fill] = []
        self.bytes = 0

    def fill(self, threads: int) -> None:
        """Reads, converts and packs. Little of that holds the GIL."""
        own, shared = self._whole_fills, iter(self._fills)
        self._fills, self._whole_fills = [], []
        _run_on_threads(own, shared, min(threads, _MOST_THREADS))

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
        if parts not in self.matrices:
            dtype, offset = self._precision_of(parts[0]), 0
            matrix = self.matrices[parts] = self._empty(parts, dtype, gated)
            for part in parts:
                for first, piece in self._source(part, dtype).pieces(_FILL_ELEMENTS):
                    fill = partial(_fill_rows, matrix, dtype, offset + first, piece)
                    self._queue_for([piece], dtype).append(fill)
                offset += part.shape[0]
        return self.matrices[parts]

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
        dtype, count = self._precision_of(parts[0]), parts[0].shape[0]
        matrices = [self._empty(parts, dtype, gated=len(parts) == 2) for _ in range(count)]
        stacks = [self._source(part, dtype) for part in parts]
        for first, piece in stacks[0].pieces(_FILL_ELEMENTS):
            pieces = [stack.rows(first, piece.shape[0]) for stack in stacks]
            fill = partial(_fill_experts, matrices[first:], dtype, pieces)
            self._queue_for(pieces, dtype).append(fill)
        return matrices

    def _queue_for(self, tensors: Sequence[Tensor], dtype: str) -> list[_Fill]:
        """Floats that are read whole are large, and may run a user's code: the caller has them."""
        is_light = dtype in PACKED or all(each.sliceable for each in tensors)
        return self._fills if is_light else self._whole_fills

    def _empty(self, parts: Sequence[Parameter], dtype: str, gated: bool) -> _kernels.Matrix:
        outputs, inputs = sum(part.shape[-2] for part in parts), parts[0].shape[-1]
        matrix = _kernels.Matrix(self._cpu, outputs, inputs, _kernels.Dtype[dtype], gated)
        self.bytes += matrix.bytes
        return matrix

    def _source(self, parameter: Parameter, dtype: str) -> Tensor:
        tensor = self._weights[parameter.name]
        return as_stored(tensor) if dtype in PACKED else tensor


def _run_on_threads(own: Sequence[_Fill], shared: Iterator[_Fill], count: int) -> None:
    """The caller's is one of them. An executor would refuse work once the main thread has ended."""
    errors: list[BaseException] = []

    def run(tasks: Iterable[_Fill]) -> None:
        try:
            for task in tasks:
                if errors:
                    return
                task()
        except BaseException as error:  # Ctrl-C too. The others end with the task that they have.
            errors.append(error)

    others = [Thread(target=run, args=[shared], name="umbel-load") for _ in range(count - 1)]
    run(chain([thread.start for thread in others], own, shared))
    for thread in filter(Thread.is_alive, others):
        thread.join()
    if errors:
        raise errors[0]


def _fill_rows(matrix: _kernels.Matrix, dtype: str, first: int, tensor: Tensor) -> None:
    for start, rows in tensor.slices():
        matrix.fill(first + start, _handed_over(rows, dtype))


def _fill_experts(matrices: Sequence[_kernels.Matrix], dtype: str, stacks: list[Tensor]) -> None:
    for index, stack in enumerate(stacks):
        for start, experts in stack.slices():
            for matrix, rows in zip(matrices[start:], experts, strict=False):
                matrix.fill(index * len(rows), _handed_over(rows, dtype))


def _handed_over(rows: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype in HELD_AS or rows.dtype == np.float64:
        rows = convert(rows, dtype if dtype in HELD_AS else "float32")
    return np.require(rows, requirements=["C", "A"])
