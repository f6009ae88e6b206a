"""Many MLPs, of which a router picks a few for each token."""

from dataclasses import dataclass

from umbel.model.block import Sublayer, share
from umbel.model.mlp import Dense
from umbel.model.ops import (
    Activation,
    ExpertsSpec,
    Linear,
    NormSpec,
    Ops,
    Parameter,
    Shard,
    Value,
)


@dataclass
class Experts(Sublayer):
    intermediate_size: int
    count: int
    top_k: int
    activation: Activation
    renormalise: bool = True
    bias: bool = False  # in the router too
    scaled: bool = False  # each expert's weight has a learned factor
    shared: Dense | None = None  # which every token passes through, under a gate of its own

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ValueError(f"a token cannot take {self.top_k} of {self.count} experts")
        scope, hidden, count = self.scope, self.hidden_size, self.count
        # A rank has a part of every expert, so that all ranks have the same work.
        own = share(self.intermediate_size, scope.rank, scope.ranks)

        def tensor(role: str, *shape: int, axis: int | None = None) -> Parameter:
            shard = None if axis is None else Shard(axis, own.start)
            return Parameter(f"{scope.prefix}expert_{role}", (count, *shape), shard)

        gate, up = (tensor(role, len(own), hidden, axis=1) for role in ("gate", "up"))
        self.spec = ExpertsSpec(
            self.top_k,
            self.renormalise,
            self.activation,
            [gate, up],
            [tensor(f"{role}.bias", len(own), axis=1) for role in ("gate", "up") if self.bias],
            tensor("down", hidden, len(own), axis=2),
            tensor("down.bias", hidden) if self.bias and scope.rank == 0 else None,
            tensor("scales") if self.scaled else None,
            all_reduce=scope.ranks > 1,
        )
        # Rounding a router's weights would change which experts run.
        router = Parameter(f"{scope.prefix}router", (count, hidden), least="bfloat16")
        self.router = Linear([router], [Parameter(f"{router.name}.bias", (count,))] * self.bias)
        self.shared = self.shared and self.shared.at(scope.inside("shared_"))
        switch = Parameter(f"{scope.prefix}shared_switch", (1, hidden), least="bfloat16")
        self.switch = self.shared and Linear([switch])

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        y = ops.experts(x, ops.linear(x, self.router), self.spec)
        if self.shared and self.switch:
            shared = self.shared.project(ops, self.shared.forward(ops, x))
            y = ops.add(y, ops.multiply(ops.linear(x, self.switch), shared, "sigmoid"))
        return y


@dataclass
class DenseAndExperts(Sublayer):
    """Gemma 4's. The two and the router each norm the input in their own way."""

    norms_its_input = True

    dense: Dense
    experts: Experts
    norm: NormSpec

    def __post_init__(self) -> None:
        self.dense, self.experts = self.dense.at(self.scope), self.experts.at(self.scope)
        self.intermediate_size = self.dense.intermediate_size
        roles = "mlp", "dense_out", "router", "experts", "experts_out"
        self.norms = [
            self.scope.named_norm(f"{r}_norm", self.norm, self.hidden_size) for r in roles
        ]

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        before_dense, after_dense, before_router, before_experts, after_experts = self.norms
        dense = self.dense.project(ops, self.dense.forward(ops, ops.norm(x, before_dense)))
        routed = ops.scale(ops.norm(x, before_router), self.hidden_size**-0.5)
        logits = ops.linear(routed, self.experts.router)
        mixed = ops.experts(ops.norm(x, before_experts), logits, self.experts.spec)
        return ops.add(ops.norm(dense, after_dense), ops.norm(mixed, after_experts))
