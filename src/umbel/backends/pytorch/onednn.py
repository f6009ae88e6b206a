"""Float32 products on an x86 CPU. PyTorch's own repack the matrix for each call, which makes a
step of a few rows much slower. These are the operators that torch.compile uses instead.

They cost more to call, and on Intel's CPUs alone PyTorch's own library, MKL, needs no repacking for
a matrix stored by columns, or for very few rows.
"""

import platform
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

_USUAL_ROWS = 16
_MKL_REPACKS_FROM = 4  # rows


def suits(dtype: torch.dtype, device: torch.device) -> bool:
    names = "_reorder_linear_weight", "_linear_pointwise"
    is_x86 = device.type == "cpu" and platform.machine() == "x86_64"
    return dtype == torch.float32 and is_x86 and all(hasattr(torch.ops.mkldnn, n) for n in names)


@cache
def _is_intel() -> bool:
    file = Path("/proc/cpuinfo")
    return file.exists() and "GenuineIntel" in file.read_text()


def pack(matrix: torch.Tensor) -> torch.Tensor:
    if _is_intel():
        return matrix.T.contiguous().T
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
    return packed


def linear(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`matrix` may be packed or not."""
    if _is_intel() and (len(x) < _MKL_REPACKS_FROM or matrix.stride(0) == 1):
        return functional.linear(x, matrix, bias)
    y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return y
