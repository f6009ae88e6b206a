"""Tensor parallelism, as a transformation of the weights.

A rank's shard is a model with fewer heads and a narrower feed-forward. The two matrices that write
to the residual stream then give partial results, which the ranks sum.
"""

from dataclasses import replace

from umbel.errors import OptionError
from umbel.model.architecture import Architecture
from umbel.model.weights import Tensor, Weights


def is_summed(name: str) -> bool:
    return name.endswith(("attention_out", ".down"))


def check_divisible(model: Architecture, ranks: int) -> None:
    if ranks > (most := min(model.heads, model.feed_forward_width)):
        raise OptionError(
            f"tensor_parallel={ranks}: each rank needs a head, and the model has {model.heads}. "
            f"Use {most} or fewer."
        )


def shard(
    model: Architecture, weights: Weights, rank: int, ranks: int
) -> tuple[Architecture, Weights]:
    heads, kv_heads = _heads(model, rank, ranks)
    inner = _share(model.feed_forward_width, rank, ranks)
    queries, keys = (
        range(r.start * model.head_size, r.stop * model.head_size) for r in (heads, kv_heads)
    )
    rows = {"query": queries, "key": keys, "value": keys, "gate": inner, "up": inner}
    columns = {"attention_out": queries, "down": inner, "position_bias": heads}
    own: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        stem = name.removesuffix(".bias")
        role = stem.rpartition(".")[2].removeprefix("cross_")
        if role in rows:
            own[name] = tensor.rows(rows[role].start, len(rows[role]))
        elif role in columns and name == stem:
            own[name] = tensor.columns(columns[role].start, len(columns[role]))
        elif rank == 0 or not (role == "head" or role in columns):  # a sum takes its bias once
            own[name] = tensor
    sizes = {"heads": len(heads), "kv_heads": len(kv_heads), "feed_forward_width": len(inner)}
    return replace(model, **sizes), own  # type: ignore[arg-type]


def _heads(model: Architecture, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. With few KV heads, several ranks keep a copy of one."""
    group = model.heads // model.kv_heads
    if ranks <= model.kv_heads:
        own = _share(model.kv_heads, rank, ranks)
        return range(own.start * group, own.stop * group), own
    teams = [_share(ranks, head, model.kv_heads) for head in range(model.kv_heads)]
    head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
    own = _share(group, team.index(rank), len(team))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def _share(total: int, index: int, parts: int) -> range:
    """The first is never the largest, since rank 0 also has the output head."""
    return range(total * index // parts, total * (index + 1) // parts)
