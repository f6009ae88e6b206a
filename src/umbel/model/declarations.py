"""What blocks are made of. Back ends read these declarations, and take a name only as a key."""

from dataclasses import dataclass, field, is_dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]
Precision: TypeAlias = Literal["int4", "int8", "bfloat16", "float32"]  # narrowest first
# What a token attends to: its sequence up to itself, all of that, or the encoder's input.
Sees: TypeAlias = Literal["past", "all", "source"]
Kind = TypeVar("Kind")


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


class KVSpec(NamedTuple):
    """A layer's keys and values, in each page. Blocks with equal specs use the same memory."""

    layer: int
    heads: int
    head_size: int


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
    """A gain that is narrower than its input applies to each head."""

    spec: NormSpec
    gain: Parameter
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
    sees: Sees = "past"
    window: int | None = None  # positions that a token sees, itself included
    bias: Parameter | None = None  # [buckets, heads], added to each score by the key's distance
    buckets: tuple[int, ...] = ()  # for the distances -d to d; those beyond share the outermost


class Scope(NamedTuple):
    """Where a block stands: in the model, and among the ranks of tensor parallelism."""

    prefix: str = ""  # of its tensors' names
    layer: int = 0
    rank: int = 0
    ranks: int = 1

    def inside(self, name: str) -> "Scope":
        return self._replace(prefix=self.prefix + name)

    def norm(self, role: str, spec: NormSpec | None, size: int) -> Norm | None:
        gain, bias = (Parameter(self.prefix + role + leaf, (size,)) for leaf in ("", ".bias"))
        return Norm(spec, gain, bias if spec.bias else None) if spec else None

    def column_parallel(self, inputs: int, outputs: dict[str, range], *, bias: bool) -> Linear:
        """A matrix for each role, with the outputs that this rank computes."""
        weights = [
            Parameter(self.prefix + role, (len(own), inputs), Shard(0, own.start))
            for role, own in outputs.items()
        ]
        biases = [Parameter(f"{w.name}.bias", w.shape[:1], w.shard) for w in weights if bias]
        return Linear(weights, biases)

    def row_parallel(self, role: str, inputs: range, outputs: int, *, bias: bool) -> Linear:
        """A matrix with the inputs that this rank has. The ranks' sum must get one bias only."""
        weight = Parameter(self.prefix + role, (outputs, len(inputs)), Shard(1, inputs.start))
        biases = [Parameter(f"{weight.name}.bias", (outputs,))] * (bias and self.rank == 0)
        return Linear([weight], biases, all_reduce=self.ranks > 1)


@dataclass
class Block:
    """A part of a model. Its fields are its sizes and settings.

    From those, `__post_init__` declares its tensors, its cache and its inner blocks, as attributes.
    """

    scope: Scope = field(default=Scope(), kw_only=True)

    def at(self, scope: Scope) -> Self:
        return replace(self, scope=scope)

    def find(self, kind: type[Kind]) -> list[Kind]:
        """All that it declares of one kind, at any depth, in order."""
        parts: dict[int, object] = {}
        _collect(self, parts)
        return [part for part in parts.values() if isinstance(part, kind)]


def share(total: int, index: int, parts: int) -> range:
    """One of several even parts. The first is never the largest: rank 0 has the head too."""
    return range(total * index // parts, total * (index + 1) // parts)


def _collect(part: object, found: dict[int, object]) -> None:
    """Looks inside dataclasses and lists. A tuple is plain data."""
    found[id(part)] = part
    inner = vars(part).values() if is_dataclass(part) else part if isinstance(part, list) else ()
    for each in inner:
        if id(each) not in found:
            _collect(each, found)
