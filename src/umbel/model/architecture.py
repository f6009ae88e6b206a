"""A model as stacks of layers, and its forward pass, for every family and every back end."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from umbel.model.attention import Attention
from umbel.model.block import Block, Sublayer
from umbel.model.experts import DenseAndExperts, Experts
from umbel.model.layer_inputs import LayerInputs
from umbel.model.mlp import Dense
from umbel.model.ops import (
    KVSpec,
    Linear,
    Norm,
    NormSpec,
    Ops,
    Parameter,
    Precision,
    StateSpec,
    Value,
)
from umbel.model.recurrent import DeltaNet, ShortConv

# Where a layer's norms stand, for each of its blocks f:
#   pre       x + f(norm(x))
#   post      norm(x + f(x))
#   output    x + norm(f(x))
#   sandwich  x + norm(f(norm(x)))
#   parallel  as pre, but the mixer and the MLP both read the layer's input
Wiring: TypeAlias = Literal["pre", "post", "output", "sandwich", "parallel"]


@dataclass
class _Wired:
    """A block, between the norms that its layer's wiring gives it."""

    block: Sublayer
    before: Norm | None
    on_output: Norm | None
    after: Norm | None
    scale: float

    def read(self, ops: Ops[Value], x: Value) -> Value:
        return self.block.forward(ops, _normed(ops, x, self.before))

    def write(self, ops: Ops[Value], inner: Value, residual: Value) -> Value:
        if self.on_output or self.scale != 1:
            y = _normed(ops, self.block.project(ops, inner), self.on_output)
            return ops.add(residual, _scaled(ops, y, self.scale))
        return _normed(ops, self.block.project(ops, inner, residual), self.after)


@dataclass
class Layer(Block):
    mixer: Attention | ShortConv | DeltaNet
    mlp: Dense | Experts | DenseAndExperts
    norm: NormSpec | None
    wiring: Wiring = "pre"
    cross: Attention | None = None
    block_scale: float = 1.0  # of what each block adds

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

    def _wired(self, block: Sublayer, role: str) -> _Wired:
        norm = block.scope.norm(f"{role}_norm", self.norm, block.hidden_size)
        if self.wiring == "post":
            return _Wired(block, None, None, norm, 1.0)
        second = self.norm if self.wiring in ("sandwich", "output") else None
        on_output = block.scope.norm(f"{role}_out_norm", second, block.hidden_size)
        before = None if self.wiring == "output" or block.norms_its_input else norm
        return _Wired(block, before, on_output, None, self.block_scale)


@dataclass
class Stack(Block):
    """A decoder or an encoder."""

    hidden_size: int
    layers: list[Layer]
    norm: NormSpec | None  # after the last layer
    learned_positions: int = 0  # how many, if it has them
    embedding_scale: float = 1.0
    embedding_norm: NormSpec | None = None  # after the positions are added
    layer_inputs: LayerInputs | None = None
    scales_layers: bool = False  # each layer's result has a learned factor

    def __post_init__(self) -> None:
        scope, shape = self.scope, (self.learned_positions, self.hidden_size)
        # Positions are few and are never multiplied, so quantising them would gain nothing.
        positions = Parameter(f"{scope.prefix}positions", shape, least="float32")
        self.positions = positions if self.learned_positions else None
        self.layers = [
            layer.at(scope.inside(f"{index}.")._replace(layer=index))
            for index, layer in enumerate(self.layers)
        ]
        self.layer_inputs = self.layer_inputs and self.layer_inputs.at(scope)
        scaled = self.layers if self.scales_layers else []
        self.factors = [Parameter(f"{layer.scope.prefix}factor", (1,)) for layer in scaled]
        self.first_norm = scope.norm("embedding_norm", self.embedding_norm, self.hidden_size)
        self.final_norm = scope.norm("final_norm", self.norm, self.hidden_size)

    def forward(self, ops: Ops[Value], embedding: Parameter, *, select: bool = False) -> Value:
        """[rows, hidden_size], or with `select` only the rows that need logits."""
        x = _scaled(ops, ops.embed_tokens(embedding), self.embedding_scale)
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions))
        x = _normed(ops, x, self.first_norm)
        inputs = self.layer_inputs.forward(ops, x) if self.layer_inputs else ()
        for index, layer in enumerate(self.layers):
            selects = select and layer is self.layers[-1]
            x = layer.forward(ops, x, select=selects)
            if self.layer_inputs:
                given = ops.select_rows(inputs[index]) if selects else inputs[index]
                x = self.layer_inputs.add_to(ops, x, index, given)
            x = ops.scale(x, self.factors[index]) if self.factors else x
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
    logit_cap: float | None = None  # as in `Ops.cap`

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

    @property
    def states(self) -> list[StateSpec]:
        """What each slot holds. Only recurrent layers have any."""
        return self.find(StateSpec)

    def forward(self, ops: Ops[Value]) -> Value:
        """Logits for the batch's selected rows: [selected, vocabulary]. Only rank 0 has them."""
        return self.logits(ops, self.decoder.forward(ops, self.embedding, select=True))

    def logits(self, ops: Ops[Value], decoded: Value) -> Value:
        x = _scaled(ops, decoded, self.output_scale)
        if not self.head:
            return x
        logits = ops.linear(x, self.head)
        return ops.cap(logits, self.logit_cap) if self.logit_cap else logits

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
