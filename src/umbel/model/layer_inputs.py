"""Per-layer embeddings, as in Gemma 4: each layer gets a small input straight from the token."""

from collections.abc import Sequence
from dataclasses import dataclass

from umbel.model.block import Block
from umbel.model.ops import Activation, Linear, NormSpec, Ops, Parameter, Value


@dataclass
class LayerInputs(Block):
    vocab_size: int
    hidden_size: int
    layers: int
    size: int  # of one layer's input
    norm: NormSpec
    activation: Activation

    def __post_init__(self) -> None:
        scope, hidden, total = self.scope, self.hidden_size, self.layers * self.size
        self.table = Parameter(f"{scope.prefix}layer_embedding", (self.vocab_size, total))
        self.projection = Linear([Parameter(f"{scope.prefix}layer_projection", (total, hidden))])
        self.projection_norm = scope.named_norm("layer_projection_norm", self.norm, self.size)
        inner = [scope.inside(f"{index}.input_") for index in range(self.layers)]
        self.gates = [Linear([Parameter(f"{s.prefix}gate", (self.size, hidden))]) for s in inner]
        self.outs = [Linear([Parameter(f"{s.prefix}out", (hidden, self.size))]) for s in inner]
        self.out_norms = [each.named_norm("out_norm", self.norm, hidden) for each in inner]

    def forward(self, ops: Ops[Value], embedded: Value) -> Sequence[Value]:
        """An input for each layer."""
        projected = ops.scale(ops.linear(embedded, self.projection), self.hidden_size**-0.5)
        own = ops.scale(ops.embed_tokens(self.table), self.size**0.5)
        both = ops.add(ops.norm(projected, self.projection_norm), own)
        return ops.split(ops.scale(both, 0.5**0.5), [self.size] * self.layers)

    def add_to(self, ops: Ops[Value], x: Value, layer: int, given: Value) -> Value:
        gated = ops.multiply(ops.activate(x, self.gates[layer], self.activation), given)
        return ops.add(x, ops.norm(ops.linear(gated, self.outs[layer]), self.out_norms[layer]))
