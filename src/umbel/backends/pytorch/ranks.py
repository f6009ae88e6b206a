"""The processes of one tensor-parallel model, and what passes between them.

They have groups of their own, so a program's default process group is left alone. Orders and signs
of life go over gloo, which notices at once when a peer is gone. NCCL does not, and only sums.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from umbel.backends.pytorch.layout import Numbers

_PATIENCE = timedelta(minutes=30)  # for a rank that is alive, and loading
_FOR_EVER = timedelta(days=3650)  # an idle model is no fault
_ORDERS, _LIFELINE = 1, 2  # tags
_LAST_WORDS = 1024  # bytes

distributed: Any = torch.distributed  # what it has depends on the build


class Ranks:
    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, *, loopback: bool
    ) -> None:
        self.rank, self.size = rank, size
        self._control = _gloo(distributed.PrefixStore("control", store), rank, size, loopback)
        self._nccl: Any = None
        if device.type == "cuda":
            self._nccl = _nccl(distributed.PrefixStore("sums", store), rank, size, loopback)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """In place."""
        if x.numel():
            (self._nccl if x.is_cuda else self._control).allreduce([x]).wait()
        return x

    def send(self, peer: int, numbers: Numbers) -> None:
        for part in np.array([len(numbers)], np.int64), numbers:
            if len(part):
                self._control.send([torch.from_numpy(part)], peer, _ORDERS).wait()

    def receive(self, peer: int) -> Numbers:
        length = torch.zeros(1, dtype=torch.int64)
        self._control.recv([length], peer, _ORDERS).wait(_FOR_EVER)
        numbers = torch.empty(int(length), dtype=torch.int64)
        if len(numbers):
            self._control.recv([numbers], peer, _ORDERS).wait()
        return numbers.numpy()

    def watch(self, peer: int, failed: Callable[[str], None]) -> threading.Thread:
        """A thread that ends when the peer does. Unless that was in order, it reports why."""

        def wait() -> None:
            words = torch.zeros(_LAST_WORDS, dtype=torch.uint8)
            try:
                self._control.recv([words], peer, _LIFELINE).wait(_FOR_EVER)
                cause = words.numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
            except RuntimeError:
                cause = f"Rank {peer} of tensor_parallel={self.size} died. Load the model again."
            if cause:
                failed(cause)

        thread = threading.Thread(target=wait, name=f"umbel-rank-{peer}", daemon=True)
        thread.start()
        return thread

    def take_leave(self, peer: int, cause: str = "") -> None:
        """Without a cause, the end is in order."""
        words = bytearray(cause.encode(errors="replace")[:_LAST_WORDS].ljust(_LAST_WORDS, b"\0"))
        with suppress(RuntimeError):  # it may be gone already
            work = self._control.send([torch.frombuffer(words, dtype=torch.uint8)], peer, _LIFELINE)
            work.wait(timedelta(seconds=5))

    def abort(self) -> None:
        """Free a thread that waits for a sum on a GPU."""
        if self._nccl is not None:
            self._nccl.abort()


def _gloo(store: Any, rank: int, size: int, loopback: bool) -> Any:
    kind = distributed.ProcessGroupGloo
    if not loopback:
        return kind(store, rank, size, _PATIENCE)
    options = kind._Options()
    options._timeout, options._devices = _PATIENCE, [kind.create_device(hostname="127.0.0.1")]
    return kind(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int, loopback: bool) -> Any:
    # Both are read from the environment alone. By default an error of NCCL's ends the process.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    if loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _PATIENCE
    return distributed.ProcessGroupNCCL(store, rank, size, options)
