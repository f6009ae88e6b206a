import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.protocols import Candidate, Edits, Indices, PageTables, Sequences, StateSlots, Top

PAGE_SIZE: int
DELTA_STRIP: int  # a delta rule's state has its values in whole strips of so many
MAX_SIZE: int  # of any dimension, and of the pool in pages

_View: TypeAlias = tuple[int, int, int]  # buffer, first column, width
_Vector: TypeAlias = Sequence[float]

def instruction_sets() -> list[str]: ...

class NativeParams:
    # The fields of `SamplingParams`, with `logit_bias` as a list of pairs.
    def __init__(self, vocabulary: int, **params: Any) -> None: ...

# From the columns of `SamplingBatch` to those of `SamplerOutput`, less the rows.
def sample(
    cpu: Cpu,
    logits: NDArray[np.float32],  # [rows, at least vocabulary]
    rows: Sequence[int],
    params: Sequence[NativeParams],
    seeds: Sequence[int],
    steps: Sequence[int],
    targets: Sequence[int],
    edits: Sequence[Edits | None],
) -> tuple[list[int], list[float], list[float], list[Top], list[Sequence[Candidate]]]: ...

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    int4 = 4
    q4_0 = 5
    q5_0 = 6
    q5_1 = 7
    q8_0 = 8
    mxfp4 = 9
    q4_k = 10
    q5_k = 11
    q6_k = 12

class NativeActivation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    sigmoid = 4
    clamped_silu = 5

class NativeSees(enum.Enum):
    past = 0
    all = 1
    source = 2

class Cpu:
    def __init__(self, isa: str, threads: int, /) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, outputs: int, inputs: int, dtype: Dtype, gated: bool = False
    ) -> None: ...
    @property
    def bytes(self) -> int: ...
    # In its dtype: bfloat16 as uint16, and blocks as bytes. int8 and int4 take any of the floats.
    # Threads may fill different rows at once.
    def fill(self, first: int, rows: NDArray[Any]) -> None: ...

class NativeAdapter:
    # For each matrix, A as [rank, inputs] and B as [outputs, rank], in float32 or bfloat16.
    def __init__(
        self, cpu: Cpu, dtype: Dtype, changes: Sequence[tuple[Matrix, NDArray[Any], NDArray[Any]]]
    ) -> None: ...
    @property
    def bytes(self) -> int: ...

class KvLayout:
    # For each layer: its KV heads, and their size.
    def __init__(self, cpu: Cpu, layers: Sequence[tuple[int, int]], dtype: Dtype, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...

class KvCache:
    def __init__(self, layout: KvLayout, pages: int, /) -> None: ...

class StateCache:
    def __init__(self, floats: int, slots: int, /) -> None: ...

class NativeExperts:
    def __init__(self, activation: NativeActivation, top_k: int, renormalise: bool, /) -> None: ...
    # A bias may be empty.
    def add(
        self, up: Matrix, up_bias: _Vector, down: Matrix, down_bias: _Vector, scale: float, /
    ) -> None: ...

class NativeConvolution:
    # The weights are [taps][width].
    def __init__(self, width: int, weights: _Vector, bias: _Vector, silu: bool, /) -> None: ...

class NativeDeltaRule:
    def __init__(
        self,
        key_heads: int,
        key_size: int,
        value_size: int,
        log_rates: _Vector,
        offsets: _Vector,
        tiled: bool,
        /,
    ) -> None: ...

class Program:
    profile: dict[str, float] | None
    def __init__(self, cpu: Cpu, cache: KvCache, /) -> None: ...
    @staticmethod
    def stride_for(width: int, /) -> int: ...
    def buffer(self, width: int, selected: bool, /) -> int: ...
    def embed(self, out: int, table: Matrix, by_position: bool, /) -> None: ...
    def norm(
        self, out: int, x: _View, gain: _Vector, bias: _Vector | None, eps: float, centre: bool, /
    ) -> None: ...
    def linear(
        self,
        out: int,
        x: _View,
        weights: Matrix,
        bias: _Vector | None,
        residual: int | None,
        activation: NativeActivation | None,
        /,
    ) -> None: ...
    def turns(self, out: int, frequencies: _Vector, amplitude: float, /) -> None: ...
    def rotary(self, out: int, x: _View, turns: _View, head_size: int, /) -> None: ...
    def attention(
        self,
        out: int,
        q: _View,
        layer: int,
        scale: float,
        sees: NativeSees,
        window: int | None,
        bias: Sequence[_Vector],  # empty, or [heads][distances from -d to d]
        cap: float,  # 0 is none
        sinks: _Vector,
        /,
    ) -> None: ...
    def experts(self, out: int, x: _View, logits: _View, layer: NativeExperts, /) -> None: ...
    def convolve(
        self, out: int, x: _View, layer: NativeConvolution, states: StateCache, offset: int, /
    ) -> None: ...
    def delta_rule(
        self,
        out: int,
        qkv: _View,
        a: _View,
        b: _View,
        layer: NativeDeltaRule,
        states: StateCache,
        offset: int,
        /,
    ) -> None: ...
    def multiply(self, out: int, a: _View, b: _View, kind: NativeActivation | None, /) -> None: ...
    def cap(self, out: int, x: _View, limit: float, /) -> None: ...
    def add(self, out: int, a: _View, b: _View, /) -> None: ...
    def scale(self, out: int, x: _View, factor: float, /) -> None: ...
    def store(self, k: _View, v: _View, layer: int, /) -> None: ...
    def select_rows(self, out: int, x: _View, /) -> None: ...
    def run(
        self,
        sequences: Sequences,
        sources: PageTables | None,
        copies: Indices,
        logit_rows: Indices,
        output: int | None,
        result: NDArray[np.float32],  # [at least the output's rows, stride_for(its width)]
        states: StateSlots | None = None,
    ) -> None: ...
