"""Starts the PyTorch back end, on one device or several. Run as a program, it is one rank."""

import json
import os
import sys
import threading
import warnings
from functools import partial

import torch

from umbel.api.loading import Started
from umbel.backends.pytorch import devices, launch
from umbel.backends.pytorch.network import Network
from umbel.backends.pytorch.parallel import ParallelRunner, Team, follow
from umbel.backends.pytorch.ranks import Ranks
from umbel.backends.pytorch.runner import TorchRunner
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.errors import OptionError, UmbelWarning
from umbel.host import default_threads
from umbel.model.sharding import check_divisible, shard
from umbel.options import LoadOptions


def check_devices(settings: LoadOptions, name: str) -> torch.device:
    """This process's device."""
    size = settings.tensor_parallel
    if size == 1:
        device = devices.find_device(name)
    elif launch.under_torchrun():
        device = launch.rank_device(name, int(os.environ["LOCAL_RANK"]), size)
    else:
        device, *_ = (launch.rank_device(name, rank, size) for rank in range(size))
    if settings.dtype == "bfloat16" and not devices.has_bfloat16(device):
        raise OptionError(
            f"dtype='bfloat16': {devices.describe(device)} lacks it. Use float16 or float32."
        )
    if settings.compile and device.type == "mps":
        raise OptionError("compile=True is for CUDA and CPUs, not device='mps'. Leave one out.")
    return device


def start(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, name: str, dtype: str, modest: bool
) -> Started:
    device, size = check_devices(settings, name), settings.tensor_parallel
    if dtype == "bfloat16" and not devices.has_bfloat16(device):
        dtype = "float32"  # float16 could overflow
    threads = settings.threads or torch.get_num_threads()
    if size == 1:
        model, weights = checkpoint.architecture, checkpoint.weights
        network = Network(model, weights, dtype, device, compile=settings.compile)
        runner = TorchRunner(
            network, network.pages_in(settings.cache_memory, modest=modest), threads
        )
    else:
        check_divisible(checkpoint.architecture, size)
        settled = settings.model_copy(update={"dtype": dtype, "device": name})
        runner = _lead(source, checkpoint, settled, device)
    where = devices.describe(device), instruction_set(), runner.threads
    return Started(runner, "torch", dtype, *where, runner.weight_bytes, runner.cache_bytes)


def instruction_set() -> str:
    return torch.backends.cpu.get_cpu_capability().lower()


def _lead(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, device: torch.device
) -> ParallelRunner:
    size = settings.tensor_parallel
    neighbours = int(os.environ["LOCAL_WORLD_SIZE"]) if launch.under_torchrun() else size
    threads = settings.threads or max(default_threads() // neighbours, 1)

    def lead(team: Team) -> ParallelRunner:
        load = partial(_shard, checkpoint, settings, device, team.ranks)
        return ParallelRunner(team, load, settings.cache_memory, threads)

    if not launch.under_torchrun():
        orders = json.dumps([source, settings.model_dump() | {"threads": threads}])
        with launch.start(__name__, orders, size, device) as (ranks, processes):
            return lead(Team(ranks, processes))
    ranks = launch.join_torchrun(size, device)
    if ranks.rank == 0:
        return lead(Team(ranks))
    load = partial(_shard, checkpoint, settings, device, ranks)
    follow(ranks, load, settings.cache_memory, threads)
    sys.exit(0)  # the rest of the user's program is rank 0's


def _shard(
    checkpoint: Checkpoint, settings: LoadOptions, device: torch.device, ranks: Ranks
) -> Network:
    return Network(
        *shard(checkpoint.architecture, checkpoint.weights, ranks.rank, ranks.size),
        settings.dtype,
        device,
        compile=settings.compile,
        all_reduce=ranks.all_reducer(),
    )


def _run_rank(rank: int, folder: str) -> None:
    def end_with_rank_0() -> None:
        while os.read(0, 1):  # it holds the pipe open for as long as it lives
            pass
        os._exit(1)

    source, options = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_rank_0, daemon=True).start()
    warnings.simplefilter("ignore", UmbelWarning)  # rank 0 has given them
    settings = LoadOptions.parse(options)
    device = launch.rank_device(settings.device, rank, settings.tensor_parallel)
    ranks = launch.join_started(folder, rank, settings.tensor_parallel, device)

    def load() -> Network:
        return _shard(open_checkpoint(source, settings), settings, device, ranks)

    follow(ranks, load, settings.cache_memory, options["threads"])
    os._exit(0)  # rank 0 is waiting, and PyTorch takes a second to unload


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), sys.argv[2])
