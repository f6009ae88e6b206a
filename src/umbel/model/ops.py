"""The operations that a back end provides, and their operands as blocks declare them.

A back end goes by these declarations, and takes a tensor's name only as a key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar, get_args

# clamped_silu is gpt-oss's gate: with both clamped to 7, gate * sigmoid(1.702 gate) * (up + 1).
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "clamped_silu"]
Precision: TypeAlias = Literal["int4", "int8", "bfloat16", "float32"]  # narrowest first
Value = TypeVar("Value")


class Shard(NamedTuple):
    """Where a rank's part of a tensor starts."""

    axis: int
    start: int


class Parameter(NamedTuple):
    """A tensor of the checkpoint. Blocks that declare the same name share it."""

    name: str
    shape: tuple[int, ...]  # of this rank's part; a matrix is (outputs, inputs)
    shard: Shard | None = None  # None if every rank has all of it
    least: Precision = "int4"  # the narrowest that quantising may make it

    def precision_in(self, dtype: str) -> str:
        """For a model that is loaded in `dtype`."""
        is_quantised = dtype in ("int4", "int8")
        return max(dtype, self.least, key=get_args(Precision).index) if is_quantised else dtype


class KVSpec(NamedTuple):
    """A layer's keys and values, in each page. Blocks with equal specs use the same memory."""

    layer: int
    heads: int
    head_size: int


class StateSpec(NamedTuple):
    """A recurrent layer's float32 state, in each slot."""

    name: str
    shape: tuple[int, ...]


@dataclass
class Linear:
    """Matrices that read one input, so that a back end may fuse them into one product."""

    weights: list[Parameter]
    biases: list[Parameter] = field(default_factory=list)  # none, or one for each matrix
    all_reduce: bool = False  # each rank has some of the inputs, so their results are summed
    wide: bool = False  # its inputs and outputs can pass the range of float16

    def __post_init__(self) -> None:
        self.name = "+".join(weight.name for weight in self.weights)
        self.sizes = tuple(weight.shape[0] for weight in self.weights)


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    epsilon: float
    bias: bool = False


@dataclass(frozen=True)
class Norm:
    """One that is narrower than its input applies to each head."""

    spec: NormSpec
    size: int
    gain: Parameter | None
    bias: Parameter | None = None


@dataclass(frozen=True)
class Rotary:
    """Turns element i of a head with element i + len(frequencies)."""

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0


@dataclass(frozen=True)
class AttentionSpec:
    """How queries meet a cache."""

    cache: KVSpec
    scale: float
    # Its own sequence up to itself, all of that, or the encoder's input.
    sees: Literal["past", "all", "source"] = "past"
    window: int | None = None  # positions that a token sees, itself included
    bias: Parameter | None = None  # [buckets, heads], added to each score by the key's distance
    buckets: tuple[int, ...] = ()  # for the distances -d to d; those beyond share the outermost
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sinks: Parameter | None = None  # [heads]: one more score, which has no value


@dataclass
class ExpertsSpec:
    """Gated MLPs. Each tensor has a first axis for the expert."""

    top_k: int
    renormalise: bool  # the weights are a softmax over the chosen experts, and not over all
    activation: Activation
    ups: list[Parameter]  # the gates, and the other factors
    up_biases: list[Parameter]  # none, or one for each of those
    down: Parameter
    down_bias: Parameter | None
    scales: Parameter | None  # of the weights
    all_reduce: bool


@dataclass(frozen=True)
class ConvSpec:
    """Each channel on its own, over a token and those just before it."""

    state: StateSpec  # [taps - 1, channels]: the last inputs
    weight: Parameter  # [channels, 1, taps], the oldest token's first
    bias: Parameter | None
    silu: bool


@dataclass(frozen=True)
class DeltaSpec:
    """S = d S + k (sigmoid(b) (v - d S'k))', which is read as S'q / sqrt(key size).

    q and k are scaled to length 1. The decay d is exp(-exp(log_rate) softplus(a + offset)).
    """

    state: StateSpec  # [heads, key size, value size]
    key_heads: int
    log_rate: Parameter
    offset: Parameter
    tiled: bool = False  # heads take the key heads in turn (0 1 0 1), and not in runs (0 0 1 1)


class Ops(Protocol[Value]):
    """Operations on one batch. A value is [rows, size], with a row for each new token."""

    def embed_tokens(self, table: Parameter) -> Value: ...

    def embed_positions(self, table: Parameter) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        """linear(x) + residual"""

    def linears(self, x: Value, linear: Linear) -> Sequence[Value]:
        """A result for each of its matrices."""

    def activate(self, x: Value, linear: Linear, kind: Activation, *, wide: bool = False) -> Value:
        """kind(up(x)), or kind(gate(x)) * up(x). A `wide` result can pass float16's range."""

    def rotary(self, x: Value, rotary: Rotary, head_size: int) -> Value: ...

    def store(self, k: Value, v: Value, cache: KVSpec) -> None:
        """Write each row's keys and values to its slot."""

    def attention(self, q: Value, spec: AttentionSpec) -> Value: ...

    def experts(self, x: Value, logits: Value, spec: ExpertsSpec) -> Value:
        """The weighted sum of the experts with the highest `logits`."""

    def convolve(self, x: Value, spec: ConvSpec) -> Value: ...

    def delta_rule(self, qkv: Value, a: Value, b: Value, spec: DeltaSpec) -> Value: ...

    def add(self, a: Value, b: Value) -> Value: ...

    def multiply(self, a: Value, b: Value, kind: Activation | None = None) -> Value:
        """kind(a) * b. `a` may have one column."""

    def scale(self, x: Value, factor: float | Parameter) -> Value: ...

    def cap(self, x: Value, limit: float) -> Value:
        """limit * tanh(x / limit)"""

    def split(self, x: Value, sizes: Sequence[int]) -> Sequence[Value]: ...

    def select_rows(self, x: Value) -> Value:
        """Keep the rows that need logits."""
