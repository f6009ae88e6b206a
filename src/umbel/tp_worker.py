"""One rank of a tensor-parallel model. Run as a program, it is a rank that rank 0 has started."""

import json
import os
import sys
import threading
import warnings
from typing import NamedTuple

import torch

from umbel.backends.pytorch import launch
from umbel.backends.pytorch.network import Network
from umbel.backends.pytorch.parallel import follow
from umbel.backends.pytorch.ranks import Ranks
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.errors import OptionError, UmbelWarning
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.block import Scope, Sublayer
from umbel.model.experts import Experts
from umbel.model.mlp import Dense
from umbel.model.weights import Tensor, Weights
from umbel.options import LoadOptions


class TPWorker(NamedTuple):
    settings: LoadOptions
    device: torch.device
    ranks: Ranks

    def load(self, checkpoint: Checkpoint) -> Network:
        """This rank's shard."""
        own = shard(checkpoint.architecture, checkpoint.weights, self.ranks.rank, self.ranks.size)
        return Network(*own, self.settings.dtype, self.device, all_reduce=self.ranks.all_reduce)


def check_divisible(model: Architecture, ranks: int) -> None:
    if whole := next((block for block in model.find(Sublayer) if not block.splits), None):
        what = "a norm across all heads" if isinstance(whole, Attention) else "recurrent layers"
        raise OptionError(
            f"tensor_parallel={ranks}: {model.family} has {what}, which Umbel cannot split. "
            "Leave it out."
        )
    heads = min(attention.heads for attention in model.find(Attention))
    mlps: list[Dense | Experts] = [*model.find(Dense), *model.find(Experts)]
    if ranks > (most := min([heads, *(mlp.intermediate_size for mlp in mlps)])):
        raise OptionError(
            f"tensor_parallel={ranks}: each rank needs a head, and the model has {heads}. "
            f"Use {most} or fewer."
        )


def shard(
    model: Architecture, weights: Weights, rank: int, ranks: int
) -> tuple[Architecture, Weights]:
    model, own = model.at(Scope(rank=rank, ranks=ranks)), dict[str, Tensor]()
    for name, shape, part, _ in model.parameters.values():
        own[name] = weights[name].cut(*part, shape[part.axis]) if part else weights[name]
    return model, own


def _end_with_rank_0() -> None:
    while os.read(0, 1):  # rank 0 holds the pipe open for as long as it lives
        pass
    os._exit(1)


def main(rank: int, folder: str) -> None:
    source, options = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    warnings.simplefilter("ignore", UmbelWarning)  # rank 0 has given them
    settings = LoadOptions.parse(options)
    device = launch.rank_device(settings.device, rank, settings.tensor_parallel)
    ranks = launch.join_started(folder, rank, settings.tensor_parallel, device)
    worker = TPWorker(settings, device, ranks)

    def load() -> Network:
        return worker.load(open_checkpoint(source, settings, again=True))

    follow(ranks, load, settings.cache_memory, options["threads"])
    os._exit(0)  # rank 0 is waiting, and PyTorch takes a second to unload


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
