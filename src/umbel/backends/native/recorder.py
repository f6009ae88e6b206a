"""`Ops` that compute nothing: they record a program, which each step then replays."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.ops import Activation, AttentionSpec, KVSpec, Linear, Norm, Parameter, Rotary
from umbel.model.weights import HELD_AS, Weights, convert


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
            dtype = parts[0].precision_in(self._dtype)  # fused matrices declare the same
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
    rows = convert(rows, dtype if dtype in HELD_AS else "float32")
    rows = np.require(rows, requirements=["C", "A"])
    return rows.view(np.uint16) if rows.itemsize == 2 else rows


def cache_dtype(dtype: str) -> _kernels.Dtype:
    """float16 weights are computed in float32."""
    return _kernels.Dtype.float32 if dtype in ("float32", "float16") else _kernels.Dtype.bfloat16


@dataclass(frozen=True, eq=False)
class Buffer:
    number: int
    selected: bool  # it has a row for each selected token, not for each token


@dataclass(frozen=True)
class Columns:
    """A value of the forward pass."""

    buffer: Buffer
    first: int
    width: int

    @property
    def view(self) -> tuple[int, int, int]:
        return self.buffer.number, self.first, self.width


class Recorder:
    def __init__(
        self, program: _kernels.Program, weights: PackedWeights, caches: Sequence[KVSpec]
    ) -> None:
        """`caches` are the layers of the program's KV cache, in order."""
        self._program = program
        self._weights = weights
        self._caches = caches
        self._spare: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self._turns: dict[Rotary, Columns] = {}

    def embed_tokens(self, table: Parameter) -> Columns:
        return self._embed(table, by_position=False)

    def embed_positions(self, table: Parameter) -> Columns:
        return self._embed(table, by_position=True)

    def norm(self, x: Columns, norm: Norm) -> Columns:
        out, gain = self._like(x), self._weights.vector([norm.gain])
        bias = self._weights.vector([norm.bias]) if norm.bias else None
        centre = norm.spec.kind == "layer"
        self._program.norm(out.buffer.number, x.view, gain, bias, norm.spec.epsilon, centre)
        return out

    def linear(self, x: Columns, linear: Linear, residual: Columns | None = None) -> Columns:
        return self._product(x, linear, residual, None)

    def linears(self, x: Columns, linear: Linear) -> list[Columns]:
        out, ends = self.linear(x, linear).buffer, accumulate(linear.sizes)
        return [Columns(out, end - n, n) for end, n in zip(ends, linear.sizes, strict=True)]

    def activate(
        self, x: Columns, linear: Linear, kind: Activation, *, wide: bool = False
    ) -> Columns:
        """Activations are float32, so any result fits."""
        return self._product(x, linear, None, kind)

    def rotary(self, x: Columns, rotary: Rotary, head_size: int) -> Columns:
        if rotary not in self._turns:
            turns = self._turns[rotary] = self._new(2 * len(rotary.frequencies), selected=False)
            self._program.turns(turns.buffer.number, rotary.frequencies, rotary.amplitude)
        out = self._like(x)
        self._program.rotary(out.buffer.number, x.view, self._turns[rotary].view, head_size)
        return out

    def store(self, k: Columns, v: Columns, cache: KVSpec) -> None:
        self._program.store(k.view, v.view, self._caches.index(cache))

    def attention(self, q: Columns, spec: AttentionSpec) -> Columns:
        out, layer = self._like(q), self._caches.index(spec.cache)
        # [heads][distances]
        bias = self._weights.floats(spec.bias)[list(spec.buckets)].T.tolist() if spec.bias else []
        settings = spec.scale, _kernels.NativeSees[spec.sees], spec.window, bias
        self._program.attention(out.buffer.number, q.view, layer, *settings)
        return out

    def add(self, a: Columns, b: Columns) -> Columns:
        out = self._like(a)
        self._program.add(out.buffer.number, a.view, b.view)
        return out

    def scale(self, x: Columns, factor: float) -> Columns:
        out = self._like(x)
        self._program.scale(out.buffer.number, x.view, factor)
        return out

    def select_rows(self, x: Columns) -> Columns:
        out = self._new(x.width, selected=True)
        self._program.select_rows(out.buffer.number, x.view)
        return out

    def _product(
        self, x: Columns, linear: Linear, residual: Columns | None, kind: Activation | None
    ) -> Columns:
        gated = kind is not None and len(linear.weights) == 2
        out = self._new(sum(linear.sizes[gated:]), x.buffer.selected)
        matrix = self._weights.matrix(*linear.weights, gated=gated)
        bias = self._weights.vector(linear.biases) or None
        addend = residual.buffer.number if residual else None
        activation = _kernels.NativeActivation[kind] if kind else None
        self._program.linear(out.buffer.number, x.view, matrix, bias, addend, activation)
        return out

    def _embed(self, table: Parameter, *, by_position: bool) -> Columns:
        out = self._new(table.shape[1], selected=False)
        self._program.embed(out.buffer.number, self._weights.matrix(table), by_position)
        return out

    def _like(self, x: Columns) -> Columns:
        return self._new(x.width, x.buffer.selected)

    def _new(self, width: int, selected: bool) -> Columns:
        spare = self._spare[width, selected]
        buffer = Buffer(spare.pop() if spare else self._program.buffer(width, selected), selected)
        # Once the forward pass drops a value, no later operation can read it. So Python's own
        # reference counts say when a buffer is free, and all layers share a handful.
        weakref.finalize(buffer, spare.append, buffer.number)
        return Columns(buffer, 0, width)
