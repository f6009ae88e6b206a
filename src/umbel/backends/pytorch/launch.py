"""How the ranks find each other: started from here on one machine, or by torchrun on several."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from umbel.backends.pytorch.devices import find_device
from umbel.backends.pytorch.ranks import Ranks, distributed
from umbel.errors import OptionError, UmbelError

_loads = count()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def rank_device(name: str, rank: int, size: int) -> torch.device:
    """`rank` counts on this machine. The ranks take GPUs from the named one on."""
    first = find_device(name)
    if not distributed.is_available():
        raise OptionError(f"tensor_parallel={size} needs a PyTorch with torch.distributed.")
    if first.type == "cpu":
        return first
    if first.type != "cuda" or not distributed.is_nccl_available():
        raise OptionError(
            f"tensor_parallel={size} needs CPUs or NCCL, and device={name!r} has none."
        )
    index, here = int(name.partition(":")[2] or 0) + rank, torch.cuda.device_count()
    if index >= here:
        raise OptionError(
            f"tensor_parallel={size} needs cuda:{index}, but this machine has {here} GPUs. "
            'Lower it, or use device="cpu".'
        )
    return torch.device("cuda", index)


def join_torchrun(size: int, device: torch.device) -> Ranks:
    if os.environ["WORLD_SIZE"] != str(size):
        raise OptionError(
            f"tensor_parallel={size}, but torchrun started {os.environ['WORLD_SIZE']} processes. "
            "Give the two the same number."
        )
    store, rank, _ = next(distributed.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    own = distributed.PrefixStore(f"umbel/{attempt}/{next(_loads)}", store)
    return Ranks(own, rank, size, device, loopback=False)


@contextmanager
def start(
    module: str, orders: str, size: int, device: torch.device
) -> Iterator[tuple[Ranks, Sequence[subprocess.Popen[bytes]]]]:
    """Run `module` for each rank but 0. It gets its rank and a folder, and a line of `orders`.

    They meet through a file, which lasts until the block ends: a TCP store would listen on every
    interface.
    """
    processes: list[subprocess.Popen[bytes]] = []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with TemporaryDirectory(prefix="umbel-", ignore_cleanup_errors=True) as folder:
            store = _file_store(folder)
            for rank in range(1, size):
                command = [sys.executable, "-P", "-m", module, str(rank), folder]
                # In a session of its own, so that Ctrl-C is rank 0's to handle.
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, start_new_session=True
                )
                processes.append(process)
            for process in processes:
                assert process.stdin
                with suppress(BrokenPipeError):
                    process.stdin.write(f"{orders}\n".encode())
                    process.stdin.flush()
            _wait_for(processes, store)
            yield Ranks(store, 0, size, device, loopback=True), processes
    except BaseException:
        end(processes, patience=0)
        raise


def join_started(folder: str, rank: int, size: int, device: torch.device) -> Ranks:
    store = _file_store(folder)
    store.set(f"ready/{rank}", "")
    return Ranks(store, rank, size, device, loopback=True)


def end(processes: Sequence[subprocess.Popen[bytes]], patience: float) -> None:
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        process.communicate()


def _file_store(folder: str) -> Any:
    return distributed.FileStore(str(Path(folder) / "store"), -1)


def _wait_for(processes: Sequence[subprocess.Popen[bytes]], store: Any) -> None:
    """gloo itself would wait for a dead process until its time ran out."""
    while not store.check([f"ready/{rank + 1}" for rank in range(len(processes))]):
        for rank, process in enumerate(processes, 1):
            if process.poll() is not None:
                raise UmbelError(
                    f"Rank {rank} of tensor_parallel={len(processes) + 1} died as it started, with "
                    f"status {process.returncode}. Its own message, if it left one, is on stderr."
                )
        time.sleep(0.02)
