"""Runs single operations of the native back end on given arrays."""

import numpy as np

from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights, cache_dtype
from umbel.backends.native.recorder import Recorder
from umbel.model.precision import convert
from umbel.model.weights import Tensor

PAGE = _kernels.PAGE_SIZE


def rounded(values, dtype):
    """Values that `dtype` holds exactly."""
    return convert(convert(np.asarray(values, np.float32), dtype), "float32")


class Rig:
    """`ops.embed_tokens(name)` feeds the rows of the named array in, by token id."""

    def __init__(self, isa, arrays, dtype="float32", threads=2, kv=(1, 1), pages=64):
        cpu = _kernels.Cpu(isa, threads)
        layout = _kernels.KvLayout(2, *kv, cache_dtype(dtype))
        self.program = _kernels.Program(cpu, _kernels.KvCache(layout, pages))
        weights = {
            name: Tensor(a.shape, "float32", lambda start, stop, a=a: a[start:stop])
            for name, a in arrays.items()
        }
        self.ops = Recorder(self.program, PackedWeights(cpu, weights, dtype), head_size=kv[1])

    def run(self, value, spans, copies=(), selected=()):
        rows = len(selected) if value.buffer.selected else sum(len(span[0]) for span in spans)
        result = np.empty((rows, self.program.stride_for(value.width)), np.float32)
        self.program.run(spans, copies, selected, value.buffer.number, result)
        return result[:, : value.width]

    def rows(self, value, tokens, start=0):
        return self.run(value, [(list(tokens), start, [0] * 300)])
