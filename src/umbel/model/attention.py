"""Attention, to a token's own sequence or to an encoder's input."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from umbel.model.block import Sublayer, share
from umbel.model.ops import (
    AttentionSpec,
    KVSpec,
    Norm,
    NormSpec,
    Ops,
    Parameter,
    Rotary,
    Shard,
    Value,
)


class PositionBias(NamedTuple):
    """A learned number for each head and distance. Layers that name one table share it."""

    table: str
    buckets: tuple[int, ...]  # as in `AttentionSpec`


@dataclass
class Attention(Sublayer):
    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_size)
    rotary: Rotary | None = None
    window: int | None = None
    position_bias: PositionBias | None = None
    sees: Literal["past", "all", "source"] = "past"
    head_norm: NormSpec | None = None  # on each head's query and key
    qkv_bias: bool = False
    out_bias: bool = False
    norm_spans_heads: bool = False  # `head_norm` takes all the heads as one
    value_norm: NormSpec | None = None  # on each head, with no gain
    cap: float | None = None  # as in `AttentionSpec`
    sinks: bool = False
    gated: bool = False  # its result is multiplied by a sigmoid of the input
    key_is_value: bool = False  # one matrix makes both
    reuses: int | None = None  # an earlier layer, whose keys and values it reads

    def __post_init__(self) -> None:
        scope, size, (heads, kv_heads) = self.scope, self.head_size, self._own_heads()
        hidden, has_bias = self.hidden_size, self.qkv_bias
        queries, keys = (range(own.start * size, own.stop * size) for own in (heads, kv_heads))
        roles = {"query": queries} | ({"output_gate": queries} if self.gated else {})
        if self.reuses is None:
            roles |= {"key": keys} if self.key_is_value else {"key": keys, "value": keys}
        if self.sees == "source":  # the query and the other two then read different inputs
            self.query = scope.column_parallel(hidden, {"query": roles.pop("query")}, bias=has_bias)
        self.qkv = scope.column_parallel(hidden, roles, bias=has_bias)
        self.splits = not self.norm_spans_heads
        widths = (size, size) if self.splits else (len(queries), len(keys))
        self.query_norm = scope.norm("query_norm", self.head_norm, widths[0])
        self.key_norm = scope.norm(
            "key_norm", self.head_norm if "key" in roles else None, widths[1]
        )
        self.out = scope.row_parallel("attention_out", queries, hidden, bias=self.out_bias)
        # Nothing reads an encoder layer's keys once it has run, so all use the first's memory.
        layer = scope.layer if self.reuses is None else self.reuses
        cache = KVSpec(0 if self.sees == "all" else layer, len(kv_heads), size)
        table, buckets = self.position_bias or ("", (0,))
        shape = max(buckets) + 1, len(heads)
        bias = Parameter(table, shape, Shard(1, heads.start)) if table else None
        scale = size**-0.5 if self.scale is None else self.scale
        sinks = Parameter(f"{scope.prefix}sinks", shape[1:], Shard(0, heads.start))
        extras = self.cap, sinks if self.sinks else None
        self.spec = AttentionSpec(cache, scale, self.sees, self.window, bias, buckets, *extras)

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        """The input of `out`: [rows, heads * head_size]."""
        if self.sees == "source":
            return ops.attention(ops.linear(x, self.query), self.spec)
        q, *rest = ops.linears(x, self.qkv)
        gate = rest.pop(0) if self.gated else None
        if rest:
            k, v = self._placed(ops, rest[0], self.key_norm), rest[-1]
            v = ops.norm(v, Norm(self.value_norm, self.head_size, None)) if self.value_norm else v
            ops.store(k, v, self.spec.cache)
        mixed = ops.attention(self._placed(ops, q, self.query_norm), self.spec)
        return mixed if gate is None else ops.multiply(gate, mixed, "sigmoid")

    def store_source(self, ops: Ops[Value], encoded: Value) -> None:
        """Cache the keys and values that `forward` will see, in the pages of the source."""
        k, v = ops.linears(encoded, self.qkv)
        ops.store(k, v, self.spec.cache)

    def _placed(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        """Queries or keys, normed and turned to their positions."""
        x = ops.norm(x, norm) if norm else x
        return ops.rotary(x, self.rotary, self.head_size) if self.rotary else x

    def _own_heads(self) -> tuple[range, range]:
        """This rank's query heads and KV heads. With few KV heads, several ranks copy one."""
        rank, ranks, group = self.scope.rank, self.scope.ranks, self.heads // self.kv_heads
        if ranks <= self.kv_heads:
            own = share(self.kv_heads, rank, ranks)
            return range(own.start * group, own.stop * group), own
        teams = [share(ranks, head, self.kv_heads) for head in range(self.kv_heads)]
        head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
        own = share(group, team.index(rank), len(team))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)
