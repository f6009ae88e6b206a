"""A model, or one rank's shard of it, on a device: its weights, its pool, and a step on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Protocol

import numpy as np
import torch

from umbel import host
from umbel.backends.pytorch import devices, layout
from umbel.backends.pytorch.adapters import DeviceAdapter, upload_adapter
from umbel.backends.pytorch.attention import kernels_for
from umbel.backends.pytorch.devices import memory_for, upload, use_threads
from umbel.backends.pytorch.layout import PAGE_SIZE, SPARE_PAGES, ZEROS, Layout, Step, plan, unpack
from umbel.backends.pytorch.logits import TorchLogits
from umbel.backends.pytorch.ops import TorchOps
from umbel.backends.pytorch.recurrent import Scan
from umbel.backends.pytorch.weights import DeviceWeights
from umbel.errors import CapacityError
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.low_rank import Changes
from umbel.model.ops import KVSpec, Linear, StateSpec
from umbel.model.weights import Weights
from umbel.protocols import Batch, Limits, Logits

_MOST_TOKENS = 1 << 21  # by default: a small model has no use for all of a large GPU


class Network:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        dtype: str,
        device: torch.device,
        *,
        all_reduce: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    ) -> None:
        self.model, self.device = model, device
        # A GPU needs many rows to be busy. On a CPU, more only delays other streams.
        self.batch_rows = 512 if device.type == "cpu" else 2048
        self._dtype, self._specs = devices.DTYPES[dtype], model.caches
        self._slot_bytes = [2 * s.heads * s.head_size * self._dtype.itemsize for s in self._specs]
        self.page_bytes = PAGE_SIZE * sum(self._slot_bytes)
        self.state_bytes, self.slots = sum(4 * prod(spec.shape) for spec in model.states), 0
        # Keys and values are [pages, slots, 2, KV heads, head size], and states [slots + 1, ...].
        self.caches: dict[KVSpec | StateSpec, torch.Tensor] = {}
        self._all_reduce = all_reduce
        self.load(weights)

    def load(self, weights: Weights) -> None:
        """In place of the weights so far, which go first."""
        vars(self).pop("weights", None)
        way_out = "Use a narrower dtype or tensor_parallel, or lower another model's cache_memory"
        with memory_for("the weights", self.device, way_out):
            self.weights = DeviceWeights(self.model, weights, self._dtype, self.device)

    def pages_in(self, cache_memory: int | None, *, modest: bool = False) -> int:
        """By default the pool takes most of a CUDA device that it need not share.

        This also sets `slots`, whose part of the memory the pages do not get.
        """
        if cache_memory is None:
            cache_memory = self._default_memory(modest or self.device.type != "cuda")
            if cache_memory < self.page_bytes:
                raise CapacityError(
                    f"The weights leave no room on {self.device} for the KV cache. Use a narrower "
                    "dtype or tensor_parallel, or try a small cache_memory."
                )
        self.slots = host.slots_in(cache_memory, self.state_bytes)
        cache_memory -= self.slots * self.state_bytes
        return min(host.pages_in(cache_memory, self.page_bytes, PAGE_SIZE), 1 << 40)

    def allocate(self, pages: int, *, stacked: bool = False) -> list[torch.Tensor]:
        """Returns the pools, each [layers, pages, ...]. With `stacked`, layers of a size share one.

        Pages are wiped as they are begun, so on a CPU they take memory only when used.
        """
        alike, pools, self.caches = defaultdict(list), [], {}
        for spec in self._specs:
            alike[spec[1:] if stacked else spec].append(spec)
        what = f"a KV cache of {pages * self.page_bytes} bytes"
        with memory_for(what, self.device, "Lower cache_memory"):
            for specs in alike.values():
                shape = len(specs), pages + SPARE_PAGES, PAGE_SIZE, 2, *specs[0][1:]
                pools.append(torch.empty(shape, dtype=self._dtype, device=self.device))
                pools[-1][:, ZEROS] = 0
                self.caches.update(zip(specs, pools[-1], strict=True))
            for state in self.model.states:
                self.caches[state] = torch.empty(
                    self.slots + 1, *state.shape, dtype=torch.float32, device=self.device
                )
                self.caches[state][-1] = 0
        return pools

    @contextmanager
    def stepping(self) -> Iterator[None]:
        way_out = "Lower cache_memory, to leave more for the work"
        with (
            torch.inference_mode(),
            devices.current(self.device),
            memory_for("a step", self.device, way_out),
        ):
            yield

    def run(self, step: Step) -> torch.Tensor:
        """[selected rows, vocabulary], in float32"""
        with self.stepping(), kernels_for(self.device):
            if step.moves.size:
                origins, targets = upload(step.moves, np.int64, self.device)
                for cache in (self.caches[spec] for spec in self._specs):
                    cache.index_put_((targets,), cache.index_select(0, origins))
            if step.encoder:
                self.model.encode(self._ops(step.encoder))
            scan = step.states and Scan.of(*step.states, self.device)
            return self.model.forward(self._ops(step.decoder, scan)).float()

    def _default_memory(self, modest: bool) -> int:
        on_host = self.device.type in ("cpu", "meta")
        free = host.memory_bytes() if on_host else devices.free_bytes(self.device)
        context = -(-self.model.context_length // PAGE_SIZE) * self.page_bytes
        context = host.with_states(context, self.state_bytes)
        if modest:
            return host.modest_cache(free, context)
        # A step's logits, its activations, and one call of attention, each with its temporaries.
        widest = max(linear.weights[0].shape[1] for linear in self.model.find(Linear))
        heads = max(attention.heads for attention in self.model.find(Attention))
        work = self.batch_rows * (8 * self.model.vocab_size + 24 * widest)
        work += 2 * layout.MAX_KEYS * max(self._slot_bytes) + 8 * layout.MAX_PAIRS * heads
        enough = max(_MOST_TOKENS // PAGE_SIZE * self.page_bytes, context)
        return min(max(free * 9 // 10 - work, free // 4), enough)

    def _ops(self, layout: Layout, scan: Scan | None = None) -> TorchOps:
        inputs = unpack(upload(layout.numbers, np.int64, self.device), layout.shape)
        return TorchOps(self.weights, self.caches, inputs, self._all_reduce, scan, layout.adapters)


class DeviceLogits(Logits, Protocol):
    @property
    def rows(self) -> torch.Tensor: ...


class TorchRunner:
    def __init__(
        self, network: Network, pages: int, threads: int, pools: list[torch.Tensor] | None = None
    ) -> None:
        """`pools` are the network's, if it has them already."""
        self.pools = network.allocate(pages) if pools is None else pools
        self.network, self.threads = network, threads
        self.limits = Limits(PAGE_SIZE, pages, network.batch_rows, state_count=network.slots)
        self.weight_bytes = network.weights.bytes
        self.cache_bytes = pages * network.page_bytes + network.slots * network.state_bytes

    def load(self, weights: Weights) -> None:
        """Others of the same shapes."""
        self.network.load(weights)

    def pack_adapter(self, changes: Changes) -> tuple[DeviceAdapter, int]:
        adapter = upload_adapter(self.network.model, changes, self.network.device)
        return adapter, sum(each.nbytes for factors in adapter.values() for each in factors)

    def run(self, batch: Batch) -> DeviceLogits:
        use_threads(self.threads)  # the setting is each thread's own
        return TorchLogits(self.network.run(plan(batch)))
