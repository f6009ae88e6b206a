"""Starts the PyTorch back end, on one device or several."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial

import torch

from umbel import tp_worker
from umbel.api.info import LoadedRunner
from umbel.backends.cuda import choice
from umbel.backends.pytorch import devices, launch
from umbel.backends.pytorch.network import Network
from umbel.backends.pytorch.parallel import ParallelRunner, Team, follow
from umbel.backends.pytorch.ranks import Ranks
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.errors import OptionError, warn
from umbel.host import default_threads
from umbel.options import LoadOptions
from umbel.tp_worker import check_divisible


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
    if settings.kernels == "triton" and (cause := choice.obstacle(device, settings.dtype, size)):
        raise choice.refusal(cause)
    return device


def gpu_memory(device: torch.device) -> tuple[str, int] | None:
    """A CUDA device's name and free bytes. The others use the host's memory."""
    return (str(device), devices.free_bytes(device)) if device.type == "cuda" else None


def start(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, name: str, dtype: str, modest: bool
) -> LoadedRunner:
    device, size = check_devices(settings, name), settings.tensor_parallel
    if dtype == "bfloat16" and not devices.has_bfloat16(device):
        dtype = "float32"  # float16 could overflow
    threads = settings.threads or torch.get_num_threads()
    path = choice.PORTABLE
    if size == 1:
        network = Network(checkpoint.architecture, checkpoint.weights, dtype, device)
        path = choice.choose(network, dtype, settings.kernels)
        runner = path.start(
            network, network.pages_in(settings.cache_memory, modest=modest), threads
        )
    else:
        check_divisible(checkpoint.architecture, size)
        settled = settings.model_copy(update={"dtype": dtype, "device": name})
        runner = _lead(source, checkpoint, settled, device)
    if settings.compile and not path.graphs:
        warn("compile=True has no effect here: only the Triton kernels' steps run as graphs.")
    where = devices.describe(device), devices.instruction_set(), runner.threads
    sizes, facts = (runner.weight_bytes, runner.cache_bytes), (path.bit_identical, path.graphs)
    return LoadedRunner(runner, "torch", dtype, *where, *sizes, path.kernels, *facts)


def _lead(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, device: torch.device
) -> ParallelRunner:
    size = settings.tensor_parallel
    neighbours = int(os.environ["LOCAL_WORLD_SIZE"]) if launch.under_torchrun() else size
    threads = settings.threads or max(default_threads() // neighbours, 1)

    def loader(ranks: Ranks) -> Callable[[], Network]:
        return partial(tp_worker.TPWorker(settings, device, ranks).load, checkpoint)

    if not launch.under_torchrun():
        orders = json.dumps([source, settings.model_dump() | {"threads": threads}])
        with launch.start(tp_worker.__name__, orders, size, device) as (ranks, processes):
            team = Team(ranks, processes)
            return ParallelRunner(team, loader(ranks), settings.cache_memory, threads)
    ranks = launch.join_torchrun(size, device)
    if ranks.rank == 0:
        return ParallelRunner(Team(ranks), loader(ranks), settings.cache_memory, threads)
    follow(ranks, loader(ranks), settings.cache_memory, threads)
    sys.exit(0)  # the rest of the user's program is rank 0's
