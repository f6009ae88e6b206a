"""A transformer, described as plain data."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

# Where a layer's norms stand, for each of its two parts f:
#   pre       x + f(norm(x))
#   post      norm(x + f(x))
#   sandwich  x + norm(f(norm(x)))
#   parallel  as pre, but both parts read the layer's input
Wiring: TypeAlias = Literal["pre", "post", "sandwich", "parallel"]


@dataclass(frozen=True)
class Norm:
    """A gain that is narrower than its input applies to each head."""

    kind: Literal["rms", "layer"]
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Turns element i of a head with element i + len(frequencies)."""

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0


@dataclass(frozen=True)
class PositionBias:
    """Adds a learned number to each score, by the distance from the query to the key."""

    table: str  # the name of a tensor: [buckets, heads]
    buckets: tuple[int, ...]  # for the distances -d to d; those beyond share the outermost


@dataclass(frozen=True)
class Attention:
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # positions that a token sees, itself included
    bias: PositionBias | None = None
    # Its own sequence up to itself, all of that, or the encoder's input.
    sees: Literal["past", "all", "source"] = "past"


@dataclass(frozen=True)
class Architecture:
    """A decoder, and its encoder if it has one."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward_width: int
    layers: tuple[Attention, ...]
    norm: Norm | None
    activation: Activation
    gated: bool
    tied: bool  # the output head is the token embedding
    learned_positions: bool = False
    biased: frozenset[str] = frozenset()  # the roles that have a bias, such as "query"
    wiring: Wiring = "pre"
    head_norms: bool = False  # on each head's query and key
    final_norm: bool = True
    embedding_scale: float = 1.0
    output_scale: float = 1.0  # of the head's input
    encoder: tuple[Attention, ...] = ()

    def tensor_shapes(self) -> Shapes:
        """Every tensor that the forward pass reads. Matrices are (outputs, inputs)."""
        shapes: Shapes = {"embedding": (self.vocab_size, self.width)}
        if self.learned_positions:
            shapes["positions"] = (self.context_length, self.width)
        for stack, layers in ("encoder.", self.encoder), ("", self.layers):
            roles = self._layer_shapes(crosses=bool(self.encoder) and not stack)
            for index, attention in enumerate(layers):
                shapes |= {f"{stack}{index}.{role}": shape for role, shape in roles.items()}
                if attention.bias:
                    shapes[attention.bias.table] = (max(attention.bias.buckets) + 1, self.heads)
            if layers and self.norm and self.final_norm:
                shapes[f"{stack}final_norm"] = (self.width,)
        if not self.tied:
            shapes["head"] = (self.vocab_size, self.width)
        for name, shape in list(shapes.items()):
            if name.rpartition(".")[2] in self.biased:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes

    def _layer_shapes(self, *, crosses: bool) -> Shapes:
        width, inner = self.width, self.feed_forward_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {
            "attention_norm": (width,),
            "query": (queries, width),
            "key": (keys, width),
            "value": (keys, width),
            "attention_out": (width, queries),
        }
        if crosses:
            shapes |= {f"cross_{role}": shape for role, shape in shapes.items()}
        if self.head_norms:
            shapes |= {"query_norm": (self.head_size,), "key_norm": (self.head_size,)}
        if self.wiring == "sandwich":
            shapes |= {"attention_out_norm": (width,), "down_norm": (width,)}
        if self.gated:
            shapes["gate"] = (inner, width)
        shapes |= {"feed_forward_norm": (width,), "up": (inner, width), "down": (width, inner)}
        return {role: s for role, s in shapes.items() if self.norm or not role.endswith("_norm")}
