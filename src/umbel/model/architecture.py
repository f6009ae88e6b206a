"""A model as stacks of layers, and its forward pass, for every family and every back end."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from umbel.model.attention import Attention
from umbel.model.block import Block
from umbel.model.mlp import Dense
from umbel.model.ops import KVSpec, Linear, Norm, NormSpec, Ops, Parameter, Precision, Value

# Where a layer's norms stand, for each of its blocks f:
#   pre       x + f(norm(x))
#   post      norm(x + f(x))
#   sandwich  x + norm(f(norm(x)))
#   parallel  as pre, but the mixer and the MLP both read the layer's input
Wiring: TypeAlias = Literal["pre", "post", "sandwich", "parallel"]


@dataclass
class _Sublayer:
    """A block, between the norms that its layer's wiring gives it."""

    block: Attention | Dense
    before: Norm | None
    on_output: Norm | None
    after: Norm | None

    def read(self, ops: Ops[Value], x: Value) -> Value:
        return self.block.forward(ops, _normed(ops, x, self.before))

    def write(self, ops: Ops[Value], inner: Value, residual: Value) -> Value:
        if self.on_output:
            return ops.add(residual, ops.norm(ops.linear(inner, self.block.out), self.on_output))
        return _normed(ops, ops.linear(inner, self.block.out, residual), self.after)


@dataclass
class Layer(Block):
    mixer: Attention
    mlp: Dense
    norm: NormSpec | None
    wiring: Wiring = "pre"
    cross: Attention | None = None

    def __post_init__(self) -> None:
        self.mixer, self.mlp = self.mixer.at(self.scope), self.mlp.at(self.scope)
        self.cross = self.cross and self.cross.at(self.scope.inside("cross_"))
        self._mixer, self._mlp = self._wired(self.mixer, "attention"), self._wired(self.mlp, "mlp")
        self._cross = self.cross and self._wired(self.cross, "attention")

    def forward(self, ops: Ops[Value], x: Value, *, select: bool = False) -> Value:
        last, inner = self._mixer, self._mixer.read(ops, x)
        if self._cross:
            x = last.write(ops, inner, x)
            last, inner = self._cross, self._cross.read(ops, x)
        if select:  # the cache is complete, so rows that need no logits have nothing left to give
            x, inner = ops.select_rows(x), ops.select_rows(inner)
        y = last.write(ops, inner, x)
        return self._mlp.write(ops, self._mlp.read(ops, x if self.wiring == "parallel" else y), y)

    def _wired(self, block: Attention | Dense, role: str) -> _Sublayer:
        norm = block.scope.norm(f"{role}_norm", self.norm, block.hidden_size)
        if self.wiring == "post":
            return _Sublayer(block, None, None, norm)
        second = self.norm if self.wiring == "sandwich" else None
        on_output = block.scope.norm(f"{role}_out_norm", second, block.hidden_size)
        return _Sublayer(block, norm, on_output, None)


@dataclass
class Stack(Block):
    """A decoder or an encoder."""

    hidden_size: int
    layers: list[Layer]
    norm: NormSpec | None  # after the last layer
    learned_positions: int = 0  # how many, if it has them
    embedding_scale: float = 1.0
    embedding_norm: NormSpec | None = None  # after the positions are added

    def __post_init__(self) -> None:
        scope, shape = self.scope, (self.learned_positions, self.hidden_size)
        # Positions are few and are never multiplied, so quantising them would gain nothing.
        positions = Parameter(f"{scope.prefix}positions", shape, least="float32")
        self.positions = positions if self.learned_positions else None
        self.layers = [
            layer.at(scope.inside(f"{index}.")._replace(layer=index))
            for index, layer in enumerate(self.layers)
        ]
        self.first_norm = scope.norm("embedding_norm", self.embedding_norm, self.hidden_size)
        self.final_norm = scope.norm("final_norm", self.norm, self.hidden_size)

    def forward(self, ops: Ops[Value], embedding: Parameter, *, select: bool = False) -> Value:
        """[rows, hidden_size], or with `select` only the rows that need logits."""
        x = _scaled(ops, ops.embed_tokens(embedding), self.embedding_scale)
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions))
        x = _normed(ops, x, self.first_norm)
        for layer in self.layers:
            x = layer.forward(ops, x, select=select and layer is self.layers[-1])
        return _normed(ops, x, self.final_norm)


@dataclass
class Architecture(Block):
    family: str
    vocab_size: int
    context_length: int
    decoder: Stack
    tied: bool  # the output head is the token embedding
    encoder: Stack | None = None
    output_scale: float = 1.0  # of the head's input
    head_bias: bool = False

    def __post_init__(self) -> None:
        self.decoder = self.decoder.at(self.scope)
        self.encoder = self.encoder and self.encoder.at(self.scope.inside("encoder."))
        # Four bits in the head alone add more than half to a model's error. After a LayerNorm a
        # few of its inputs dwarf the rest, and even 8 bits lose those.
        layers, shape = self.decoder.layers, (self.vocab_size, self.decoder.hidden_size)
        norm = self.decoder.norm or (layers[-1].norm if layers else None)
        least: Precision = "bfloat16" if norm and norm.kind == "layer" else "int8"
        self.embedding = Parameter("embedding", shape, least=least if self.tied else "int8")
        head = self.embedding if self.tied else Parameter("head", shape, least=least)
        biases = [Parameter("head.bias", shape[:1])] * self.head_bias
        self.head = Linear([head], biases) if self.scope.rank == 0 else None

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {each.name: each for each in [self.embedding, *self.find(Parameter)]}

    @property
    def caches(self) -> list[KVSpec]:
        """What each page holds."""
        return list(dict.fromkeys(self.find(KVSpec)))

    def forward(self, ops: Ops[Value]) -> Value:
        """Logits for the batch's selected rows: [selected, vocabulary]. Only rank 0 has them."""
        x = _scaled(ops, self.decoder.forward(ops, self.embedding, select=True), self.output_scale)
        return ops.linear(x, self.head) if self.head else x

    def encode(self, ops: Ops[Value]) -> None:
        """Read whole inputs, and cache in their pages what the decoder will attend to."""
        assert self.encoder
        encoded = self.encoder.forward(ops, self.embedding)
        for layer in self.decoder.layers:
            if layer.cross:
                layer.cross.store_source(ops, encoded)


def _normed(ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
    return ops.norm(x, norm) if norm else x


def _scaled(ops: Ops[Value], x: Value, factor: float) -> Value:
    return x if factor == 1 else ops.scale(x, factor)
