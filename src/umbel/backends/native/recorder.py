"""`Ops` that compute nothing: they record a program, which each step then replays."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.model.declarations import (
    Activation,
    AttentionSpec,
    KVSpec,
    Linear,
    Norm,
    Parameter,
    Rotary,
)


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
            self._turns[rotary] = self._new(2 * len(rotary.frequencies), selected=False)
            self._program.turns(
                self._turns[rotary].buffer.number, rotary.frequencies, rotary.amplitude
            )
        out = self._like(x)
        self._program.rotary(out.buffer.number, x.view, self._turns[rotary].view, head_size)
        return out

    def store(self, k: Columns, v: Columns, cache: KVSpec) -> None:
        self._program.store(k.view, v.view, self._caches.index(cache))

    def attention(self, q: Columns, spec: AttentionSpec) -> Columns:
        out, layer, sees = (
            self._like(q),
            self._caches.index(spec.cache),
            _kernels.NativeSees[spec.sees],
        )
        # [heads][distances]
        bias = self._weights.floats(spec.bias)[list(spec.buckets)].T.tolist() if spec.bias else []
        self._program.attention(
            out.buffer.number, q.view, layer, spec.scale, sees, spec.window, bias
        )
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
        self._program.linear(
            out.buffer.number,
            x.view,
            self._weights.matrix(*linear.weights, gated=gated),
            self._weights.vector(linear.biases) or None,
            residual.buffer.number if residual else None,
            _kernels.NativeActivation[kind] if kind else None,
        )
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
