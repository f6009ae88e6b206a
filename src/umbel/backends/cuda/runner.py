"""A step on the Triton kernels: plan it, send the plan, replay the layers, and launch the head."""

from functools import partial

import torch

from umbel.backends.cuda.graphs import Graphs
from umbel.backends.cuda.kernels import attention, pages, products
from umbel.backends.cuda.ops import Launch, TritonOps
from umbel.backends.cuda.planner import Planner, bucket, fields_of
from umbel.backends.cuda.sampler import CudaLogits
from umbel.backends.pytorch.devices import memory_for
from umbel.backends.pytorch.layout import ZEROS
from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.backends.pytorch.recurrent import Scan
from umbel.model.attention import Attention
from umbel.model.weights import Weights
from umbel.protocols import Batch, Indices

_PART_BYTES, _MOST_PARTS = 128 << 20, 1 << 14  # for attention's partial results
_FIRST_NUMBERS = 1 << 20


class CudaRunner(TorchRunner):
    """On the portable path's weights and pool. The head and the choice of tokens are outside the
    graphs, since their shapes follow the requests. The host launches them while the layers run."""

    def __init__(
        self, network: Network, page_count: int, threads: int, *, graphs: bool, guesses: bool
    ) -> None:
        """With `guesses`, the engine is told that a tile's rows cost no more than one."""
        super().__init__(network, page_count, threads, network.allocate(page_count, stacked=True))
        model, device = network.model, network.device
        self.limits = self.limits._replace(free_rows=products.TILINGS[-1].rows if guesses else 1)
        self.graphs, self.tilings = Graphs(device, captures=graphs), products.TILINGS
        blocks = model.find(Attention)
        job_rows = [attention.rows_in_a_job(b.heads // b.kv_heads, b.head_size) for b in blocks]
        part_bytes = max((4 * b.heads * b.head_size for b in blocks), default=1)
        spare_parts = min(_PART_BYTES // part_bytes, _MOST_PARTS)
        self._planner = Planner(self.limits.page_size, min(job_rows, default=1), spare_parts)
        self._programs = 2 * _multiprocessors(device)
        # The graphs read the first of these and write the second.
        shape = bucket(network.batch_rows), model.decoder.hidden_size
        with memory_for("a step", device, "Lower cache_memory, to leave more for the work"):
            self._numbers = torch.empty(_FIRST_NUMBERS, dtype=torch.int32, device=device)
            self._decoded = torch.empty(shape, dtype=torch.float32, device=device)
        self._no_logits = self._decoded.new_empty(0, model.vocab_size)
        self._logits = CudaLogits(self._no_logits)
        self._make_weights_dense()

    def load(self, weights: Weights) -> None:
        self.graphs.clear()  # which point at the old ones
        super().load(weights)
        self._make_weights_dense()

    def without_kernels(self) -> TorchRunner:
        """On the same weights and pool. It cannot read the pages so far, which were not wiped."""
        for pool in self.pools:
            pool[:, ZEROS] = 0
        return TorchRunner(self.network, self.limits.page_count, self.threads, self.pools)

    def run(self, batch: Batch) -> CudaLogits:
        network, sequences, plan = self.network, batch.sequences, self._planner.plan
        self._logits.rows = self._no_logits  # whose memory this step may need
        rows = len(sequences.tokens) if batch.states else bucket(len(sequences.tokens))
        with network.stepping():
            extras = batch.copies, batch.logit_rows, self._logits.pack(batch.sampling)
            step = plan(sequences, rows, batch.sources, *extras)
            self._send(step.numbers)
            copies, selected, self._logits.jobs = (self._numbers[place] for place in step.extras)
            for pool in self.pools if len(batch.copies) else ():
                pages.copy_pages(pool, copies)
            if inputs := batch.encode:
                numbers = plan(inputs, len(inputs.tokens), causal=False).numbers
                sent = torch.from_numpy(numbers).to(network.device, non_blocking=True)
                network.model.encode(ops := self._ops(sent, len(inputs.tokens)))
                ops.finish()
            if batch.states:  # the recurrent layers' operations differ from step to step
                self._decode(rows, Scan.of(sequences.starts, batch.states, network.device))
            else:
                self.graphs.run(rows, partial(self._decode, rows))
            if len(batch.logit_rows):
                ops = self._ops(self._numbers, rows)
                decoded = self._decoded.index_select(0, selected)
                self._logits.rows = ops.computed(network.model.logits(ops, decoded))
        return self._logits

    def _send(self, numbers: Indices) -> None:
        if len(numbers) > len(self._numbers):
            self.graphs.clear()
            self._numbers = self._numbers.new_empty(2 * len(numbers))
        # CUDA stages pageable memory before it returns. A pinned buffer could be written again too
        # soon, since a step that chooses no token does not wait for the device.
        self._numbers[: len(numbers)].copy_(torch.from_numpy(numbers), non_blocking=True)

    def _decode(self, rows: int, scan: Scan | None = None) -> None:
        model, ops = self.network.model, self._ops(self._numbers, rows, scan)
        self._decoded[:rows] = ops.computed(model.decoder.forward(ops, model.embedding))

    def _ops(self, numbers: torch.Tensor, rows: int, scan: Scan | None = None) -> TritonOps:
        network, fields = self.network, fields_of(numbers, rows)
        launch = Launch(self.tilings, self._programs, self._planner.most_parts(rows))
        return TritonOps(network.weights, network.caches, fields, launch, scan)

    def _make_weights_dense(self) -> None:
        """A live module's may be views. Only the step from one expert to the next is free."""
        tensors = self.network.weights.tensors
        with memory_for("the weights", self.network.device, "Use kernels='portable'"):
            for name, tensor in tensors.items():
                if not (tensor[0] if tensor.ndim == 3 else tensor).is_contiguous():
                    tensors[name] = tensor.contiguous()


def _multiprocessors(device: torch.device) -> int:
    is_card = device.type == "cuda"  # and not Triton's interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count if is_card else 1
