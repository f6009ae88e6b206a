"""A model on one PyTorch device."""

from umbel.backends.pytorch.devices import use_threads
from umbel.backends.pytorch.layout import plan
from umbel.backends.pytorch.logits import TorchLogits
from umbel.backends.pytorch.network import Network
from umbel.backends.pytorch.tiling import PAGE_SIZE
from umbel.protocols import Batch, Limits


class TorchRunner:
    def __init__(self, network: Network, pages: int, threads: int) -> None:
        network.allocate(pages)
        self.network, self.threads = network, threads
        self.limits = Limits(PAGE_SIZE, pages, network.batch_rows)
        self.weight_bytes = network.weight_bytes
        self.cache_bytes = pages * network.page_bytes

    def run(self, batch: Batch) -> TorchLogits:
        use_threads(self.threads)  # the setting is each thread's own
        return TorchLogits(self.network.run(plan(batch, bucket=self.network.compiled is not None)))
