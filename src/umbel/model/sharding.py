"""Tensor parallelism: a rank runs the same blocks, and each declares its part of its tensors."""

from umbel.errors import OptionError
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.declarations import Scope
from umbel.model.mlp import Dense
from umbel.model.weights import Tensor, Weights


def check_divisible(model: Architecture, ranks: int) -> None:
    heads = min(attention.heads for attention in model.find(Attention))
    if ranks > (most := min([heads, *(mlp.intermediate_size for mlp in model.find(Dense))])):
        raise OptionError(
            f"tensor_parallel={ranks}: each rank needs a head, and the model has {heads}. "
            f"Use {most} or fewer."
        )


def shard(
    model: Architecture, weights: Weights, rank: int, ranks: int
) -> tuple[Architecture, Weights]:
    model, own = model.at(Scope(rank=rank, ranks=ranks)), dict[str, Tensor]()
    for name, shape, part, _ in model.parameters.values():
        cut = weights[name].columns if part and part.axis else weights[name].rows
        own[name] = cut(part.start, shape[part.axis]) if part else weights[name]
    return model, own
