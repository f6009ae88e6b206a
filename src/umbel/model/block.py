"""What every block is: sizes and settings, from which it declares its tensors and its cache."""

from dataclasses import dataclass, field, is_dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeVar

from umbel.model.ops import Linear, Norm, NormSpec, Ops, Parameter, Shard, Value

Kind = TypeVar("Kind")


class Scope(NamedTuple):
    """Where a block stands: in the model, and among the ranks of tensor parallelism."""

    prefix: str = ""  # of its tensors' names
    layer: int = 0
    rank: int = 0
    ranks: int = 1

    def inside(self, name: str) -> "Scope":
        return self._replace(prefix=self.prefix + name)

    def norm(self, role: str, spec: NormSpec | None, size: int) -> Norm | None:
        return self.named_norm(role, spec, size) if spec else None

    def named_norm(self, role: str, spec: NormSpec, size: int) -> Norm:
        gain, bias = (Parameter(self.prefix + role + leaf, (size,)) for leaf in ("", ".bias"))
        return Norm(spec, size, gain, bias if spec.bias else None)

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
    """Its `__post_init__` declares its tensors, its cache and its inner blocks, as attributes."""

    scope: Scope = field(default=Scope(), kw_only=True)

    def at(self, scope: Scope) -> Self:
        return replace(self, scope=scope)

    def find(self, kind: type[Kind]) -> list[Kind]:
        """All that it declares of one kind, at any depth, in order."""
        parts: dict[int, object] = {}
        _collect(self, parts)
        return [part for part in parts.values() if isinstance(part, kind)]


@dataclass
class Sublayer(Block):
    """A layer's mixer or MLP: what it adds to the residual stream is `project` of `forward`."""

    norms_its_input: ClassVar[bool] = False

    hidden_size: int
    out: Linear | None = field(init=False, repr=False, compare=False, default=None)
    splits: bool = field(init=False, repr=False, default=True)  # over ranks

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        raise NotImplementedError

    def project(self, ops: Ops[Value], inner: Value, residual: Value | None = None) -> Value:
        if self.out:
            return ops.linear(inner, self.out, residual)
        return inner if residual is None else ops.add(residual, inner)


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
