"""A model on the CPU: one call into the kernels for each batch."""

import os

from umbel import host
from umbel.backends.native import _kernels
from umbel.backends.native.logits import NativeLogits
from umbel.backends.native.packing import PackedWeights, cache_dtype
from umbel.backends.native.recorder import Recorder
from umbel.errors import OptionError
from umbel.model.architecture import Architecture
from umbel.model.weights import Weights
from umbel.protocols import Batch, Limits

# Enough for reading the weights to cost a few percent of a step; more only delays other streams.
BATCH_ROWS = 256
# Until about so many, the wait for the weights is much of a step.
FREE_ROWS = 12


class NativeRunner:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        *,
        dtype: str,
        threads: int | None = None,
        cache_memory: int | None = None,
    ) -> None:
        self.isa = _instruction_set()
        self.threads = threads or host.default_threads()
        self._cpu = _kernels.Cpu(self.isa, self.threads)
        caches = model.caches
        shapes = [(cache.heads, cache.head_size) for cache in caches]
        layout = _kernels.KvLayout(self._cpu, shapes, cache_dtype(dtype))
        pages = _page_count(cache_memory, layout.page_bytes, model.context_length)
        self.limits = Limits(_kernels.PAGE_SIZE, pages, BATCH_ROWS, FREE_ROWS)
        self.cache_bytes = pages * layout.page_bytes
        try:
            cache = _kernels.KvCache(layout, pages)
        except MemoryError:
            raise OptionError(
                f"The system refused a KV cache of {self.cache_bytes} bytes. Lower cache_memory."
            ) from None
        packed = PackedWeights(self._cpu, weights, dtype)
        self._program, self._encoder = (_kernels.Program(self._cpu, cache) for _ in range(2))
        self._output = model.forward(Recorder(self._program, packed, caches)).buffer.number
        if model.encoder:
            model.encode(Recorder(self._encoder, packed, caches))
        self.weight_bytes = packed.bytes
        self._logits = NativeLogits(self._cpu, model.vocab_size)

    def run(self, batch: Batch) -> NativeLogits:
        self._logits.make_room(len(batch.logit_rows))
        copies, wanted, result = batch.copies, batch.logit_rows, self._logits.rows
        if batch.encode:
            self._encoder.run(batch.encode, None, copies, wanted[:0], None, result)
            copies = copies[:0]
        self._program.run(batch.sequences, batch.sources, copies, wanted, self._output, result)
        return self._logits


def _instruction_set() -> str:
    """The fastest that the CPU has, or the one that UMBEL_ISA names."""
    supported = _kernels.instruction_sets()
    name = os.environ.get("UMBEL_ISA") or supported[0]
    if name not in supported:
        raise OptionError(f"UMBEL_ISA={name}: this CPU can run {', '.join(supported)}.")
    return name


def _page_count(cache_memory: int | None, page_bytes: int, context_length: int) -> int:
    if cache_memory is None:
        memory = host.memory_bytes()
        whole_context = -(-context_length // _kernels.PAGE_SIZE) * page_bytes
        cache_memory = max(min(2 << 30, memory // 4), min(whole_context, memory // 2))
    if cache_memory < page_bytes:
        raise OptionError(
            f"cache_memory={cache_memory} is less than one page of {_kernels.PAGE_SIZE} tokens. "
            f"Give this model at least {page_bytes} bytes."
        )
    return min(cache_memory // page_bytes, _kernels.MAX_SIZE)
