"""Work that is launched from Python once, and from then on replayed as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from umbel.backends.pytorch.devices import capture_lock
from umbel.errors import cause_of, warn


class Graphs:
    """The work may only read and write tensors that outlive its graph. It returns nothing, and one
    runs at a time, so all the graphs share the memory for what they make along the way."""

    def __init__(self, device: torch.device, *, captures: bool) -> None:
        self.by_key: dict[int, torch.cuda.CUDAGraph] = {}
        self.captures = captures  # until one fails
        self._device = device
        self._stream: torch.cuda.Stream | None = None  # to share memory, they must share this

    def run(self, key: int, work: Callable[[], None]) -> None:
        if graph := self.by_key.get(key):
            with _outside_inference_mode():
                graph.replay()
            return
        work()  # a capture runs nothing, and cannot load a kernel that it meets for the first time
        if self.captures:
            shared = next((other.pool() for other in self.by_key.values()), None)
            pool = shared or torch.cuda.graph_pool_handle()
            try:
                self.by_key[key] = self._capture(work, pool)
            except RuntimeError as error:
                self.captures = False
                self._recover(pool)
                warn(
                    f"A CUDA graph could not be captured ({cause_of(error)}). Steps that have none "
                    "yet are launched a kernel at a time, which is slower."
                )

    def clear(self) -> None:
        """For when a tensor that they point at has moved."""
        self.by_key.clear()

    def _capture(self, work: Callable[[], object], pool: Any) -> "torch.cuda.CUDAGraph":
        """Without `torch.cuda.graph`, which waits for the whole device and empties the allocator's
        cache, and leaves the thread on the wrong stream if the capture fails."""
        self._stream = self._stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        with capture_lock, _no_collection(), torch.cuda.stream(self._stream):
            with _outside_inference_mode():
                # thread_local lets other threads, such as another model's, go on using the GPU.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def _recover(self, pool: Any) -> None:
        """A capture is spoilt if, for one, another thread waits for the whole device. Older
        versions of PyTorch then take it to be under way for good: the allocator frees nothing or
        fails an assertion, and the generator refuses the whole process its random numbers."""
        for name in "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool":  # in 2.6
            with suppress(AttributeError, RuntimeError):  # the second, if it has ended already
                getattr(torch._C, name)(self._device.index, pool)
        with suppress(RuntimeError):  # only a capture that ends well resets the generator
            self._capture(lambda: torch.zeros(1, device=self._device), None)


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
