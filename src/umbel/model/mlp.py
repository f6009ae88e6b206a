"""The part of a layer that works on each token alone."""

from dataclasses import dataclass

from umbel.model.block import Sublayer, share
from umbel.model.ops import Activation, Ops, Value


@dataclass
class Dense(Sublayer):
    intermediate_size: int
    activation: Activation
    gated: bool = False
    bias: bool = False
    wide: bool = False  # its activations can pass the range of float16

    def __post_init__(self) -> None:
        scope = self.scope
        own = share(self.intermediate_size, scope.rank, scope.ranks)
        roles = {"gate": own, "up": own} if self.gated else {"up": own}
        self.up = scope.column_parallel(self.hidden_size, roles, bias=self.bias)
        self.out = scope.row_parallel("down", own, self.hidden_size, bias=self.bias)
        self.out.wide = self.wide

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        """The input of `out`: [rows, intermediate_size]."""
        return ops.activate(x, self.up, self.activation, wide=self.wide)
