"""Work that is launched from Python once, and from then on replayed as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from umbel.errors import cause_of, warn

_one_at_a_time = threading.Lock()  # PyTorch allows a process one capture at once


class Graphs:
    """The work may only read and write tensors that outlive its graph. It returns nothing, and one
    runs at a time, so all the graphs share the memory for what they make along the way."""

    def __init__(self, *, captures: bool) -> None:
        self.by_key: dict[int, torch.cuda.CUDAGraph] = {}
        self.captures = captures  # until one fails
        self._stream: torch.cuda.Stream | None = None  # to share memory, they must share this

    def run(self, key: int, work: Callable[[], None]) -> None:
        if graph := self.by_key.get(key):
            with _outside_inference_mode():
                graph.replay()
            return
        work()  # a capture runs nothing, and cannot load a kernel that it meets for the first time
        if self.captures:
            try:
                self.by_key[key] = self._capture(work)
            except RuntimeError as error:
                self.captures = False
                warn(
                    f"A CUDA graph could not be captured ({cause_of(error)}). Steps that have none "
                    "yet are launched a kernel at a time, which is slower."
                )

    def clear(self) -> None:
        """For when a tensor that they point at has moved."""
        self.by_key.clear()

    def _capture(self, work: Callable[[], None]) -> "torch.cuda.CUDAGraph":
        """Without `torch.cuda.graph`, which waits for the whole device and empties the allocator's
        cache, and leaves the thread on the wrong stream if the capture fails."""
        self._stream = self._stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self.by_key.values()), None)
        with _one_at_a_time, _no_collection(), torch.cuda.stream(self._stream):
            with _outside_inference_mode():
                # thread_local lets other threads, such as another model's, go on using the GPU.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph


def _outside_inference_mode() -> torch.inference_mode:
    """A graph makes and fills tensors of the random generator's, which the user's graphs share."""
    return torch.inference_mode(False)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy some old graph, and that would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
