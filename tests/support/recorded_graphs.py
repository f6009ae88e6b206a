"""A stand-in for CUDA graphs, on the CPU.

As with the real ones, a capture runs nothing and refuses to pass values between host and device.
A replay runs no Python of the caller's: the same launches, with the same numbers, on the same
memory. What the work made along the way is NaN before each.
"""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

_CROSSINGS = "_local_scalar_dense", "item", "lift_fresh", "nonzero"


class RecordedGraph:
    capturing = None

    def __init__(self):
        self.steps, self.replays, self._patch = [], 0, pytest.MonkeyPatch()

    def pool(self):
        return 0, id(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        launch = JITFunction.run

        def record(kernel, *args, **options):
            self.steps.append((kernel.__name__, partial(launch, kernel, *args, **options)))

        self._patch.setattr(JITFunction, "run", record)
        self._patch.setattr(RecordedGraph, "capturing", self)

    def capture_end(self):
        self._patch.undo()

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


def install(patch):
    patch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    patch.setattr(torch.cuda, "Stream", object)
    patch.setattr(torch.cuda, "stream", lambda _: _OnStream())
