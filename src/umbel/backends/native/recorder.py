"""`Ops` that compute nothing: they record a program, which each step then replays."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.model.ops import (
    Activation,
    AttentionSpec,
    ConvSpec,
    DeltaSpec,
    ExpertsSpec,
    KVSpec,
    Linear,
    Norm,
    Parameter,
    Rotary,
    StateSpec,
)


def cache_dtype(dtype: str) -> _kernels.Dtype:
    """float16 weights are computed in float32."""
    return _kernels.Dtype.float32 if dtype in ("float32", "float16") else _kernels.Dtype.bfloat16


class StateLayout:
    """Where each recurrent layer's state lies in a slot."""

    def __init__(self, specs: Sequence[StateSpec]) -> None:
        strip = _kernels.DELTA_STRIP  # whole strips also keep each on cache lines of its own
        sizes = (prod(s.shape[:-1]) * -(-s.shape[-1] // strip) * strip for s in specs)
        *starts, self.floats = accumulate(sizes, initial=0)
        self.offsets = dict(zip(specs, starts, strict=True))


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
        self,
        program: _kernels.Program,
        weights: PackedWeights,
        caches: Sequence[KVSpec],
        states: tuple[_kernels.StateCache, StateLayout] | None = None,
    ) -> None:
        """`caches` are the layers of the program's KV cache, in order."""
        self._program = program
        self._weights = weights
        self._caches, self._states = caches, states
        self._spare: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self._turns: dict[Rotary, Columns] = {}

    def embed_tokens(self, table: Parameter) -> Columns:
        return self._embed(table, by_position=False)

    def embed_positions(self, table: Parameter) -> Columns:
        return self._embed(table, by_position=True)

    def norm(self, x: Columns, norm: Norm) -> Columns:
        out = self._like(x)
        gain = self._weights.vector([norm.gain]) if norm.gain else [1.0] * norm.size
        bias = self._weights.vector([norm.bias]) if norm.bias else None
        centre = norm.spec.kind == "layer"
        self._program.norm(out.buffer.number, x.view, gain, bias, norm.spec.epsilon, centre)
        return out

    def linear(self, x: Columns, linear: Linear, residual: Columns | None = None) -> Columns:
        return self._product(x, linear, residual, None)

    def linears(self, x: Columns, linear: Linear) -> list[Columns]:
        runs = self._weights.alike(linear)
        return [each for run in runs for each in self.split(self.linear(x, run), run.sizes)]

    def activate(
        self, x: Columns, linear: Linear, kind: Activation, *, wide: bool = False
    ) -> Columns:
        """Activations are float32, so any result fits."""
        first, *other = self._weights.alike(linear)
        y = self._product(x, first, None, kind)
        return self.multiply(y, self.linear(x, other[0])) if other else y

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
        sinks = self._weights.vector([spec.sinks] if spec.sinks else [])
        self._program.attention(out.buffer.number, q.view, layer, *settings, spec.cap or 0, sinks)
        return out

    def experts(self, x: Columns, logits: Columns, spec: ExpertsSpec) -> Columns:
        out = self._like(x)
        self._program.experts(out.buffer.number, x.view, logits.view, self._weights.experts(spec))
        return out

    def convolve(self, x: Columns, spec: ConvSpec) -> Columns:
        out, by_tap = self._like(x), self._weights.floats(spec.weight).T.ravel().tolist()
        bias = self._weights.vector([spec.bias] if spec.bias else [])
        layer = _kernels.NativeConvolution(x.width, by_tap, bias, spec.silu)
        self._program.convolve(out.buffer.number, x.view, layer, *self._place_of(spec.state))
        return out

    def delta_rule(self, qkv: Columns, a: Columns, b: Columns, spec: DeltaSpec) -> Columns:
        heads, key_size, value_size = spec.state.shape
        out = self._new(heads * value_size, selected=False)
        rates, offsets = (self._weights.vector([each]) for each in (spec.log_rate, spec.offset))
        sizes = spec.key_heads, key_size, value_size
        layer = _kernels.NativeDeltaRule(*sizes, rates, offsets, spec.tiled)
        views = qkv.view, a.view, b.view
        self._program.delta_rule(out.buffer.number, *views, layer, *self._place_of(spec.state))
        return out

    def multiply(self, a: Columns, b: Columns, kind: Activation | None = None) -> Columns:
        out, activation = self._like(b), _kernels.NativeActivation[kind] if kind else None
        self._program.multiply(out.buffer.number, a.view, b.view, activation)
        return out

    def cap(self, x: Columns, limit: float) -> Columns:
        out = self._like(x)
        self._program.cap(out.buffer.number, x.view, limit)
        return out

    def split(self, x: Columns, sizes: Sequence[int]) -> list[Columns]:
        firsts = accumulate(sizes, initial=x.first)
        return [Columns(x.buffer, first, n) for n, first in zip(sizes, firsts, strict=False)]

    def add(self, a: Columns, b: Columns) -> Columns:
        out = self._like(a)
        self._program.add(out.buffer.number, a.view, b.view)
        return out

    def scale(self, x: Columns, factor: float | Parameter) -> Columns:
        out = self._like(x)
        (factor,) = self._weights.vector([factor]) if isinstance(factor, Parameter) else [factor]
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

    def _place_of(self, state: StateSpec) -> tuple[_kernels.StateCache, int]:
        assert self._states
        return self._states[0], self._states[1].offsets[state]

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
