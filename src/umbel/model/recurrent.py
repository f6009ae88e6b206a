"""Mixers that keep a state of a fixed size in place of keys and values."""

from dataclasses import dataclass

from umbel.model.block import Scope, Sublayer
from umbel.model.ops import ConvSpec, DeltaSpec, Linear, NormSpec, Ops, Parameter, StateSpec, Value


def _convolution(scope: Scope, width: int, taps: int, *, bias: bool, silu: bool) -> ConvSpec:
    name = f"{scope.prefix}convolution"
    weight, offsets = Parameter(name, (width, 1, taps)), Parameter(f"{name}.bias", (width,))
    return ConvSpec(StateSpec(name, (taps - 1, width)), weight, offsets if bias else None, silu)


@dataclass
class ShortConv(Sublayer):
    """LFM2's: c * convolution(b * x)."""

    taps: int
    bias: bool = False

    def __post_init__(self) -> None:
        scope, size, self.splits = self.scope, self.hidden_size, False
        roles = dict.fromkeys(("conv_b", "conv_c", "conv_x"), range(size))
        self.inputs = scope.column_parallel(size, roles, bias=self.bias)
        self.convolution = _convolution(scope, size, self.taps, bias=self.bias, silu=False)
        self.out = scope.row_parallel("mixer_out", range(size), size, bias=self.bias)

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        b, c, x = ops.linears(x, self.inputs)
        return ops.multiply(c, ops.convolve(ops.multiply(b, x), self.convolution))


@dataclass
class DeltaNet(Sublayer):
    """Gated DeltaNet (Yang et al., 2024): each head keeps a matrix from keys to values."""

    heads: int
    key_heads: int  # for queries too
    key_size: int
    value_size: int
    taps: int
    norm: NormSpec
    tiled: bool = False  # as in `DeltaSpec`

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.heads} value heads")
        scope, hidden, name = self.scope, self.hidden_size, f"{self.scope.prefix}delta_"
        values, self.splits = self.heads * self.value_size, False
        mixed = 2 * self.key_heads * self.key_size + values
        roles = {"delta_qkv": range(mixed), "delta_gate": range(values)}
        self.inputs = scope.column_parallel(hidden, roles, bias=False)
        # An error in a decay compounds over all the tokens after it.
        shape = self.heads, hidden
        self.rates = Linear([Parameter(name + role, shape, least="bfloat16") for role in "ab"])
        self.convolution = _convolution(scope, mixed, self.taps, bias=False, silu=True)
        state = StateSpec(name, (self.heads, self.key_size, self.value_size))
        rate, offset = (Parameter(name + role, (self.heads,)) for role in ("log_rate", "offset"))
        self.spec = DeltaSpec(state, self.key_heads, rate, offset, self.tiled)
        self.head_norm = scope.named_norm("delta_norm", self.norm, self.value_size)
        self.out = scope.row_parallel("mixer_out", range(values), hidden, bias=False)

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        (qkv, gate), (a, b) = ops.linears(x, self.inputs), ops.linears(x, self.rates)
        recalled = ops.delta_rule(ops.convolve(qkv, self.convolution), a, b, self.spec)
        return ops.multiply(gate, ops.norm(recalled, self.head_norm), "silu")
