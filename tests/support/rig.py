"""Runs single operations of the native back end on given arrays."""

import numpy as np

from tests.support.batches import ints, sequences_of
from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.backends.native.recorder import Recorder, StateLayout, cache_dtype
from umbel.model.ops import KVSpec, Linear, Parameter
from umbel.model.quantised import PACKED
from umbel.model.weights import Tensor, convert

PAGE = _kernels.PAGE_SIZE
BFLOAT16_DOT = "amx", "avx512bf16", "neonbf16"
FIXED_POINT = ("avx2", "avx512", "avx512vnni")  # these hold bfloat16 as 16-bit integers
SHORT_SUMS = ("avx2", "avx512")  # these add products of bytes in 16 bits


def rounded(values, dtype):
    """Values that `dtype` holds exactly."""
    return convert(convert(np.asarray(values, np.float32), dtype), "float32")


def tensor_of(array, dtype="float32"):
    return Tensor(array.shape, dtype, lambda start, stop: array[start:stop])


class Rig:
    """`ops` takes the declarations that `table` and `linear` make of the named arrays."""

    def __init__(self, isa, arrays, dtype="float32", threads=2, kv=(1, 1), pages=64, states=()):
        cpu = _kernels.Cpu(isa, threads)
        # The first layer has another shape, so the second's place in a page is put to the test.
        self.cache, other = KVSpec(1, *kv), KVSpec(0, 3, 5)
        layout = _kernels.KvLayout(cpu, [other[1:], kv], cache_dtype(dtype))
        self.program = _kernels.Program(cpu, _kernels.KvCache(layout, pages))
        weights = {name: a if isinstance(a, Tensor) else tensor_of(a) for name, a in arrays.items()}

        def precision_of(parameter):
            own = weights[parameter.name].dtype
            return own if own in PACKED else parameter.precision_in(dtype)

        packed, slot = PackedWeights(cpu, weights, precision_of), StateLayout(states)
        slots = _kernels.StateCache(slot.floats, 4), slot
        self.ops = Recorder(self.program, packed, [other, self.cache], slots)
        self._cpu, self._arrays, self.packed = cpu, arrays, packed

    def table(self, name, least="int4"):
        return Parameter(name, self._arrays[name].shape, least=least)

    def linear(self, *names):
        biases = [self.table(f"{name}.bias") for name in names if f"{name}.bias" in self._arrays]
        return Linear([self.table(name) for name in names], biases)

    def feed(self, rows):
        """A value with these rows, by token id, in float32 whatever the dtype."""
        table = _kernels.Matrix(self._cpu, *rows.shape, _kernels.Dtype.float32)
        table.fill(0, np.ascontiguousarray(rows, np.float32))
        value = self.ops._new(rows.shape[1], selected=False)
        self.program.embed(value.buffer.number, table, False)
        return value

    def run(self, value, spans, copies=(), selected=(), slots=None):
        self.packed.fill(2)
        rows = len(selected) if value.buffer.selected else sum(len(span[0]) for span in spans)
        result = np.empty((rows, self.program.stride_for(value.width)), np.float32)
        batch = sequences_of(spans), None, ints(copies), ints(selected)
        self.program.run(*batch, value.buffer.number, result, slots)
        return result[:, : value.width]

    def rows(self, value, tokens, start=0):
        return self.run(value, [(list(tokens), start, [0] * 300)])


def as_held(isa, dtype, weights):
    """A matrix as `dtype` holds it. test_fixed_point.py and test_quantised.py bound the change."""
    if dtype.startswith("float") or (dtype == "bfloat16" and isa not in FIXED_POINT):
        return np.float64(rounded(weights, dtype))
    rig = Rig(isa, {"w": np.float32(weights)}, dtype)
    return np.float64(rig.rows(rig.ops.embed_tokens(rig.table("w")), range(len(weights))))


def as_multiplied(isa, dtype, x):
    """Inputs as they are rounded for fixed-point weights: their product with the identity."""
    if dtype != "bfloat16" or isa not in FIXED_POINT:
        return np.float64(x)
    rig = Rig(isa, {"same": np.eye(x.shape[1], dtype=np.float32)}, dtype)
    return np.float64(rig.rows(rig.ops.linear(rig.feed(x), rig.linear("same")), range(len(x))))


def as_inputs(isa, dtype, x):
    """Rounded in groups of 32 for quantised weights, as the kernels are said to."""
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    peaks = abs(groups).max(-1, keepdims=True).clip(1e-30)
    if isa in SHORT_SUMS and dtype in ("int8", "int4", "q8_0"):
        peaks = np.maximum(peaks, abs(groups[..., ::2] + groups[..., 1::2]).max(-1, keepdims=True))
    elif isa in SHORT_SUMS:  # whole multiples of a unit for the row
        unit = peaks.max(1, keepdims=True) / np.float32(32767)
        peaks = np.minimum(np.floor(peaks / unit) + 1, 32767) * unit
    rounded = np.rint(groups * (127 / peaks)) * np.float64(peaks / 127)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]
