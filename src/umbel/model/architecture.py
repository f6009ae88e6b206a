"""A transformer, described as plain data."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Turns element i of a head with element i + len(frequencies)."""

    frequencies: tuple[float, ...]  # radians per position


@dataclass(frozen=True)
class Attention:
    """One layer's causal self-attention."""

    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # positions that a token sees, itself included


@dataclass(frozen=True)
class Architecture:
    """A pre-norm decoder."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward_width: int
    layers: tuple[Attention, ...]
    norm: Norm
    activation: Activation
    gated: bool
    learned_positions: bool
    tied: bool  # the output head is the token embedding
    biased: frozenset[str] = frozenset()  # the roles that have a bias, such as "query"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the forward pass reads. Matrices are (outputs, inputs)."""
        width, inner = self.width, self.feed_forward_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attention_norm": (width,),
            "query": (queries, width),
            "key": (keys, width),
            "value": (keys, width),
            "attention_out": (width, queries),
            "feed_forward_norm": (width,),
            "up": (inner, width),
            "down": (width, inner),
        }
        if self.gated:
            layer["gate"] = (inner, width)
        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_size, width)}
        if self.learned_positions:
            shapes["positions"] = (self.context_length, width)
        for index in range(len(self.layers)):
            shapes |= {f"{index}.{role}": shape for role, shape in layer.items()}
        shapes["final_norm"] = (width,)
        if not self.tied:
            shapes["head"] = (self.vocab_size, width)
        for name, shape in list(shapes.items()):
            if name.rpartition(".")[2] in self.biased:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes
