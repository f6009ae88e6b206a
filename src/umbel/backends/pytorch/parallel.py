"""A model split over ranks. Rank 0 has the engine and the output head; others repeat its steps."""

import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from umbel.backends.pytorch import devices, launch
from umbel.backends.pytorch.layout import Layout, Numbers, Shape, Step, plan
from umbel.backends.pytorch.logits import TorchLogits
from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.backends.pytorch.ranks import Ranks
from umbel.errors import UmbelError
from umbel.protocols import Batch, SamplerOutput, SamplingBatch

_PATIENCE = 5.0  # seconds for a rank to end by itself


class Team:
    """The other ranks, as rank 0 sees them. One failure ends them all."""

    def __init__(self, ranks: Ranks, processes: Sequence[subprocess.Popen[bytes]] = ()) -> None:
        self.ranks, self.peers = ranks, range(1, ranks.size)
        self._processes, self._process = processes, os.getpid()
        self.failure: str | None = None
        self._ending = threading.Lock()  # taken once, and for good
        self._watchers = [ranks.watch(peer, self._fail) for peer in self.peers]

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that all ranks do. If it stops half way, they cannot get back in step."""
        self._check()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):  # perhaps a lost connection, whose cause is coming
                self._watchers[0].join(1)
            self._check()
            self._fail(_last_words(0, self.ranks.size, error))
            raise
        self._check()  # a sum that NCCL gave up on raises nothing

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        if self._ending.acquire(blocking=False):
            for peer in self.peers:
                with suppress(RuntimeError):
                    self.ranks.send(peer, np.empty(0, np.int64))
                self.ranks.take_leave(peer)
            self.ranks.abort()
        launch.end(self._processes, _PATIENCE)
        for watcher in self._watchers:
            if watcher is not threading.current_thread():
                watcher.join(_PATIENCE)

    def _check(self) -> None:
        if self.failure:
            raise UmbelError(self.failure) from None

    def _fail(self, cause: str) -> None:
        if self._ending.acquire(blocking=False):
            self.failure = cause
            for process in self._processes:
                process.kill()
            for peer in self.peers:
                self.ranks.take_leave(peer, cause)
            self.ranks.abort()


class ParallelRunner(TorchRunner):
    def __init__(
        self, team: Team, load: Callable[[], Network], cache_memory: int | None, threads: int
    ) -> None:
        self._team = team
        weakref.finalize(self, team.close)
        with team.together():
            network = _load(team.ranks, load)
            theirs = [int(team.ranks.receive(peer)[0]) for peer in team.peers]
            pages = min(network.pages_in(cache_memory), *theirs)
            for peer in team.peers:
                team.ranks.send(peer, np.array([pages]))
            super().__init__(network, pages, threads)
            for peer in team.peers:
                team.ranks.receive(peer)

    @property
    def failure(self) -> str | None:
        """Why no step can run again."""
        return self._team.failure

    def run(self, batch: Batch) -> Any:
        devices.use_threads(self.threads)
        step = plan(batch)
        message = _packed(step)
        with self._team.together():
            for peer in self._team.peers:
                self._team.ranks.send(peer, message)
            return _CheckedLogits(TorchLogits(self.network.run(step)), self._team)


class _CheckedLogits(NamedTuple):
    """On a GPU, sampling is the first thing that waits for the sums."""

    logits: TorchLogits
    team: Team

    def sample(self, batch: SamplingBatch) -> SamplerOutput:
        with self.team.together():
            return self.logits.sample(batch)


def follow(
    ranks: Ranks, load: Callable[[], Network], cache_memory: int | None, threads: int
) -> None:
    """Run rank 0's steps until it closes the model. On any failure, the process ends."""
    watcher = ranks.watch(0, _give_up)
    try:
        devices.use_threads(threads)
        network = _load(ranks, load)
        ranks.send(0, np.array([network.pages_in(cache_memory)]))
        network.allocate(pages := int(ranks.receive(0)[0]))
        ranks.send(0, np.array([pages]))
        while len(message := ranks.receive(0)):
            network.run(_unpacked(message))
    except Exception as error:
        if isinstance(error, RuntimeError):
            watcher.join(1)
        ranks.take_leave(0, cause := _last_words(ranks.rank, ranks.size, error))
        _give_up(cause)
    ranks.take_leave(0)
    ranks.abort()
    watcher.join(_PATIENCE)


def _load(ranks: Ranks, load: Callable[[], Network]) -> Network:
    network = load()
    # NCCL connects, and takes its memory, at the first sum. So that comes before the pool.
    with devices.current(network.device):
        ranks.all_reduce(torch.zeros(1, device=network.device)).item()
    return network


def _give_up(cause: str) -> NoReturn:
    """At once: the main thread may be waiting for a sum that will never come."""
    if launch.under_torchrun():  # else the user sees rank 0's error
        print(f"umbel: {cause}", file=sys.stderr, flush=True)
    os._exit(1)


def _last_words(rank: int, size: int, error: BaseException) -> str:
    cause = str(error) if isinstance(error, UmbelError) else f"{error!r}. Load the model again."
    return f"Rank {rank} of tensor_parallel={size} failed: {cause}"


def _packed(step: Step) -> Numbers:
    """The sizes of all parts but the last, then the parts. The first is the shapes, in JSON."""
    encoder, decoder = step.encoder, step.decoder
    shapes = json.dumps([encoder and encoder.shape, decoder.shape]).encode()
    nothing = np.empty(0, np.int64)
    text = np.frombuffer(shapes, np.uint8).astype(np.int64)
    parts = [text, step.moves.ravel(), encoder.numbers if encoder else nothing]
    return np.concatenate([[len(part) for part in parts], *parts, decoder.numbers], dtype=np.int64)


def _unpacked(message: Numbers) -> Step:
    def layout(fields: Any, numbers: Numbers) -> Layout:
        rows, selected, *views = fields
        own, source = (tuple(map(tuple, sizes)) for sizes in views)
        return Layout(Shape(rows, selected, own, source), numbers)

    shapes, moves, encoder, decoder = np.split(message[3:], message[:3].cumsum())
    first, second = json.loads(bytes(shapes.tolist()))
    return Step(moves.reshape(2, -1), first and layout(first, encoder), layout(second, decoder))
