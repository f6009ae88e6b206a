"""Whether a model runs on the Triton kernels or on the portable operations."""

from typing import Literal, NamedTuple

import torch

from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.errors import OptionError, cause_of, warn


class KernelChoice(NamedTuple):
    kernels: Literal["triton", "portable"]
    bit_identical: bool = False
    graphs: bool = False

    def start(self, network: Network, pages: int, threads: int) -> TorchRunner:
        if self.kernels == "portable":
            return TorchRunner(network, pages, threads)
        from umbel.backends.cuda.runner import CudaRunner

        # Guessing ahead is on by default only where it changes no bit.
        return CudaRunner(network, pages, threads, graphs=self.graphs, guesses=self.bit_identical)


PORTABLE = KernelChoice("portable")


def obstacle(device: torch.device, dtype: str, ranks: int = 1) -> str | None:
    """Why the kernels are not meant for this."""
    if ranks > 1:
        return "they do not run with tensor_parallel"
    if dtype == "float32":
        return "they are for bfloat16 and float16, and this is float32"
    return None if _is_fit(device) else f"they need an NVIDIA GPU from Ampere on, not {device}"


def refusal(cause: str) -> OptionError:
    return OptionError(f"kernels='triton' cannot apply: {cause}. Leave it out.")


def choose(network: Network, dtype: str, wish: str) -> KernelChoice:
    """`wish` is the option `kernels`. This comes before the network has its pool."""
    if wish == "portable":
        return PORTABLE
    if cause := obstacle(network.device, dtype):
        if wish == "triton":
            raise refusal(cause)
        return PORTABLE
    try:
        from umbel.backends.cuda.check import check

        with torch.autocast(network.device.type, enabled=False):  # as in the engine's thread
            verdict = check(network)
    except Exception as error:  # of Triton's import, its compilers, the driver or the card
        cause = f"they failed to run ({cause_of(_root(error))})"
        if wish == "triton":
            raise refusal(cause) from error
    else:
        if not verdict.fault:
            return KernelChoice("triton", verdict.bit_identical, verdict.graphs)
        cause = verdict.fault
        if wish == "triton":
            warn(f"The Triton kernels run since kernels='triton' forces them, but {cause}.")
            return KernelChoice("triton", False, verdict.graphs)
    warn(
        f"Umbel's Triton kernels are not used, since {cause}. The portable operations are slower, "
        "and results may vary with the batch. kernels='portable' skips this check."
    )
    return PORTABLE


def _is_fit(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _root(error: BaseException) -> BaseException:
    """Triton's own errors start with a place in the source, and keep the reason in their cause."""
    return _root(error.__cause__) if error.__cause__ else error
