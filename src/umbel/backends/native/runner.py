"""A model on the CPU: one call into the kernels for each batch, and one to choose its tokens."""

import os
from dataclasses import fields
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from umbel import host
from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.backends.native.recorder import Recorder, StateLayout, cache_dtype
from umbel.errors import OptionError
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.experts import Experts
from umbel.model.low_rank import Changes, fused
from umbel.model.precision import precisions
from umbel.model.weights import Weights, convert
from umbel.protocols import Batch, Limits, SamplerOutput, SamplingBatch, SamplingParams

# Enough for reading the weights to cost a few percent of a step; more only delays other streams.
BATCH_ROWS = 256
# Until about so many, the wait for the weights is much of a step.
FREE_ROWS = 12
_SMALLEST = 10**8  # weights: a smaller model's steps are short however long the context


class NativeLogits:
    def __init__(self, cpu: _kernels.Cpu, vocab_size: int) -> None:
        self.rows = np.empty((0, _kernels.Program.stride_for(vocab_size)), np.float32)
        self._cpu, self._vocab_size = cpu, vocab_size
        self._registered = WeakKeyDictionary[SamplingParams, _kernels.NativeParams]()

    def make_room(self, rows: int) -> None:
        if rows > len(self.rows):
            self.rows = np.empty((rows, self.rows.shape[1]), np.float32)

    def sample(self, batch: SamplingBatch) -> SamplerOutput:
        rows, params = batch.rows, batch.params
        native = [self._registered.get(each) or self._register(each) for each in params]
        columns = _kernels.sample(
            self._cpu, self.rows, rows, native, batch.seeds, batch.steps, batch.targets, batch.edits
        )
        kept = [
            self.rows[row, : self._vocab_size].copy() if each.keep_row else None
            for row, each in zip(rows, params, strict=True)
        ]
        return SamplerOutput(*columns, kept)

    def _register(self, params: SamplingParams) -> _kernels.NativeParams:
        values = {field.name: getattr(params, field.name) for field in fields(params)}
        values["logit_bias"] = list(params.logit_bias.items())
        self._registered[params] = _kernels.NativeParams(self._vocab_size, **values)
        return self._registered[params]


class NativeRunner:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        dtype: str,
        threads: int | None,
        limit: int | None,
    ) -> None:
        """`limit` is the cache's, in bytes."""
        self.isa = _instruction_set()
        self.threads = threads or host.default_threads()
        self._cpu = _kernels.Cpu(self.isa, self.threads)
        caches = model.caches
        shapes = [(cache.heads, cache.head_size) for cache in caches]
        layout = _kernels.KvLayout(self._cpu, shapes, cache_dtype(dtype))
        context = -(-model.context_length // _kernels.PAGE_SIZE) * layout.page_bytes
        slot = StateLayout(model.states)
        slot_bytes = 4 * slot.floats
        memory = limit or host.modest_cache(
            host.memory_bytes(), host.with_states(context, slot_bytes)
        )
        slots = host.slots_in(memory, slot_bytes)
        pages = host.pages_in(memory - slots * slot_bytes, layout.page_bytes, _kernels.PAGE_SIZE)
        pages, rows = min(pages, _kernels.MAX_SIZE), (BATCH_ROWS, FREE_ROWS)
        self.limits = Limits(_kernels.PAGE_SIZE, pages, *rows, _heavy_context(model), slots)
        self.cache_bytes = pages * layout.page_bytes + slots * slot_bytes
        try:
            cache = _kernels.KvCache(layout, pages)
            states = (_kernels.StateCache(slot.floats, slots), slot) if slots else None
        except MemoryError:
            raise OptionError(
                f"The system refused a KV cache of {self.cache_bytes} bytes. Lower cache_memory."
            ) from None
        packed = PackedWeights(self._cpu, weights, precisions(model, weights, dtype).__getitem__)
        self._program, self._encoder = (_kernels.Program(self._cpu, cache) for _ in range(2))
        self._output = model.forward(Recorder(self._program, packed, caches, states)).buffer.number
        if model.encoder:
            model.encode(Recorder(self._encoder, packed, caches))
        packed.fill(self.threads)
        self.weight_bytes, self._matrices = packed.bytes, packed.matrices
        self._adapter_dtype = cache_dtype(dtype)
        self._logits = NativeLogits(self._cpu, model.vocab_size)

    def pack_adapter(self, changes: Changes) -> tuple[_kernels.NativeAdapter, int]:
        dtype, each_matrix = self._adapter_dtype, []
        for parts, matrix in self._matrices.items():
            if factors := fused(parts, changes):
                a, b = (np.ascontiguousarray(convert(each, dtype.name)) for each in factors)
                each_matrix.append((matrix, a, b))
        packed = _kernels.NativeAdapter(self._cpu, dtype, each_matrix)
        return packed, packed.bytes

    def run(self, batch: Batch) -> NativeLogits:
        self._logits.make_room(len(batch.logit_rows))
        copies, wanted, result = batch.copies, batch.logit_rows, self._logits.rows
        if batch.encode:
            self._encoder.run(batch.encode, None, copies, wanted[:0], None, result)
            copies = copies[:0]
        sequences = batch.sequences, batch.sources
        self._program.run(*sequences, copies, wanted, self._output, result, batch.states)
        return self._logits


def _heavy_context(model: Architecture) -> int:
    """Attention's multiply-adds take about three times as long as the matrices'."""
    weights = sum(prod(parameter.shape) for parameter in model.parameters.values())
    for each in model.find(Experts):  # a row meets only its own
        weights -= 3 * (each.count - each.top_k) * each.hidden_size * each.intermediate_size
    per_token = sum(2 * each.heads * each.head_size for each in model.decoder.find(Attention))
    return max(weights, _SMALLEST) // (3 * max(per_token, 1))


def _instruction_set() -> str:
    """The fastest that the CPU has, or the one that UMBEL_ISA names."""
    supported = _kernels.instruction_sets()
    name = os.environ.get("UMBEL_ISA") or supported[0]
    if name not in supported:
        raise OptionError(f"UMBEL_ISA={name}: this CPU can run {', '.join(supported)}.")
    return name
