"""A stand-in for CUDA graphs, on the CPU.

As with the real ones, a capture runs nothing and refuses to pass values between host and device.
A replay runs no Python of the caller's: the same launches, with the same numbers, on the same
memory. What the work made along the way is NaN before each. A spoilt capture leaves the allocator
and the generator capturing, as older versions of PyTorch do.
"""

from functools import partial
from itertools import count

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

_CROSSINGS = "_local_scalar_dense", "item", "lift_fresh", "nonzero"
_pools = count(1)


class RecordedGraph:
    capturing = None
    pools_in_capture, generator_in_capture = frozenset(), False

    def __init__(self):
        self.steps, self.replays, self._patch = [], 0, pytest.MonkeyPatch()
        self.is_spoilt = False

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        launch, self._pool = JITFunction.run, pool or _new_pool()
        RecordedGraph.pools_in_capture |= {self._pool}
        RecordedGraph.generator_in_capture = True

        def record(kernel, *args, **options):
            self.steps.append((kernel.__name__, partial(launch, kernel, *args, **options)))

        self._patch.setattr(JITFunction, "run", record)
        self._patch.setattr(RecordedGraph, "capturing", self)

    def capture_end(self):
        self._patch.undo()
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        _end_allocating(None, self._pool)
        RecordedGraph.generator_in_capture = False

    def replay(self):
        self.replays += 1
        with torch.inference_mode():
            for _, step in self.steps:
                step()

    @property
    def launches(self):
        return [name for name, _ in self.steps if "empty" not in name]


class _OnStream(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, call = function.__name__.partition(".")[0], partial(function, *args, **kwargs or {})
        if not (graph := RecordedGraph.capturing):
            return call()
        if name in _CROSSINGS:
            graph.is_spoilt = True
            raise RuntimeError(f"{name} is not permitted when stream is capturing")
        if function._schema.is_mutable:
            graph.steps.append((name, call))
            return args[0]
        result = call()
        if torch.is_tensor(result) and not _shares_memory(result, args[0]):
            result.fill_(torch.nan if result.is_floating_point() else 2**31 - 1)
            graph.steps.append((name, lambda: result.copy_(call())))
        return result


def _shares_memory(a, b):
    return torch.is_tensor(b) and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _new_pool():
    return 0, next(_pools)


def _end_allocating(device, pool):
    if pool not in RecordedGraph.pools_in_capture:
        raise RuntimeError("not currently recording to mempool_id")
    RecordedGraph.pools_in_capture -= {pool}


def install(patch):
    patch.setattr(RecordedGraph, "pools_in_capture", frozenset())
    patch.setattr(torch._C, "_cuda_endAllocateToPool", _end_allocating, raising=False)
    patch.setattr(torch.cuda, "graph_pool_handle", _new_pool)
    patch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    patch.setattr(torch.cuda, "Stream", object)
    patch.setattr(torch.cuda, "stream", lambda _: _OnStream())
