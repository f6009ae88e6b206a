"""`Ops` that compute nothing: they record a program, which each step then replays."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.model.architecture import Activation, Attention, Norm, Rotary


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
    def __init__(self, program: _kernels.Program, weights: PackedWeights, head_size: int) -> None:
        self._program = program
        self._weights = weights
        self._head_size = head_size
        self._spare: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self._turns: dict[Rotary, Columns] = {}

    def embed_tokens(self, name: str) -> Columns:
        return self._embed(name, by_position=False)

    def embed_positions(self, name: str) -> Columns:
        return self._embed(name, by_position=True)

    def norm(self, x: Columns, name: str, norm: Norm) -> Columns:
        out = self._like(x)
        gain, bias = self._weights.vector(name), self._weights.bias(name)
        centre = norm.kind == "layer"
        self._program.norm(out.buffer.number, x.view, gain, bias, norm.epsilon, centre)
        return out

    def linear(self, x: Columns, name: str, plus: Columns | None = None) -> Columns:
        return self._product(x, [name], plus=plus)

    def linears(self, x: Columns, *names: str) -> list[Columns]:
        out = self._product(x, names).buffer
        widths = [self._weights.shape(name)[0] for name in names]
        ends = accumulate(widths)
        return [Columns(out, end - width, width) for end, width in zip(ends, widths, strict=True)]

    def expand(self, x: Columns, kind: Activation, up: str, gate: str | None = None) -> Columns:
        return self._product(x, [gate, up] if gate else [up], activation=_kernels.Activation[kind])

    def rotary(self, x: Columns, rotary: Rotary) -> Columns:
        if rotary not in self._turns:
            self._turns[rotary] = self._new(2 * len(rotary.frequencies), selected=False)
            self._program.turns(
                self._turns[rotary].buffer.number, rotary.frequencies, rotary.amplitude
            )
        out = self._like(x)
        self._program.rotary(out.buffer.number, x.view, self._turns[rotary].view, self._head_size)
        return out

    def store(self, k: Columns, v: Columns, layer: int) -> None:
        self._program.store(k.view, v.view, layer)

    def attention(self, q: Columns, layer: int, attention: Attention) -> Columns:
        out, sees = self._like(q), _kernels.Sees[attention.sees]
        bias = self._weights.position_bias(attention.bias) if attention.bias else []
        self._program.attention(
            out.buffer.number, q.view, layer, attention.scale, sees, attention.window, bias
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
        self,
        x: Columns,
        names: Sequence[str],
        plus: Columns | None = None,
        activation: _kernels.Activation | None = None,
    ) -> Columns:
        gated = activation is not None and len(names) == 2
        width = sum(self._weights.shape(name)[0] for name in names[gated:])
        out = self._new(width, x.buffer.selected)
        matrix, bias = self._weights.matrix(*names, gated=gated), self._weights.bias(*names)
        addend = plus.buffer.number if plus else None
        self._program.linear(out.buffer.number, x.view, matrix, bias, addend, activation)
        return out

    def _embed(self, name: str, *, by_position: bool) -> Columns:
        out = self._new(self._weights.shape(name)[1], selected=False)
        self._program.embed(out.buffer.number, self._weights.matrix(name), by_position)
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
