"""Devices, their memory, and the way to them from the host."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from umbel.errors import DeviceMemoryError, OptionError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# PyTorch allows a process one capture of a graph at once, and cannot empty its cache during it.
capture_lock = threading.Lock()


def find_device(name: str) -> torch.device:
    """With its index, since each thread has a current device of its own."""
    kind, _, index = name.partition(":")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise OptionError(f'device={name!r}: PyTorch finds no Apple GPU here. Use device="cpu".')
    if kind != "cuda":
        return torch.device(name)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        built = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        cause = "finds no GPU. Check the driver" if built else "has no CUDA. Install one that has"
        raise OptionError(
            f'device={name!r}: PyTorch {torch.__version__} {cause}, or use device="cpu".'
        )
    if index and int(index) >= count:
        raise OptionError(f"device={name!r}: the GPUs here are cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def multiplies_slowly(dtype: torch.dtype, device: torch.device) -> bool:
    """On a CPU with no instructions for 16 bits, PyTorch multiplies them slower than float32."""
    if device.type != "cpu" or dtype == torch.float32:
        return False
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return True
    if dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return not torch.cpu._is_avx512_bf16_supported()  # oneDNN would say yes, and emulate it
    kind = "bf16" if dtype == torch.bfloat16 else "fp16"
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")()


def describe(device: torch.device) -> str:
    is_cuda = device.type == "cuda"
    return f"{device} ({torch.cuda.get_device_name(device)})" if is_cuda else str(device)


def instruction_set() -> str:
    return torch.backends.cpu.get_cpu_capability().lower()


def free_bytes(device: torch.device) -> int:
    """Of a GPU."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    with capture_lock, torch.cuda.device(device):
        torch.cuda.empty_cache()  # what PyTorch keeps for reuse counts as taken
        return torch.cuda.mem_get_info(device)[0]


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    # CUDA stages pageable memory before it returns. MPS would read it after it was freed.
    host = torch.from_numpy(np.array(values, dtype))
    return host.to(device, non_blocking=device.type == "cuda")


def current(device: torch.device) -> Any:
    """A context in which streams, graphs and collectives are those of `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = "out of memory", "can't allocate memory", "Invalid buffer size", "ALLOC_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def memory_for(what: str, device: torch.device, way_out: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None  # whose frames hold the tensors that filled the device
        raise DeviceMemoryError(f"{device} ran out of memory for {what}. {way_out}.") from None
