"""Float32 products on an x86 CPU. PyTorch's own repack the matrix for each call, which makes a
step of a few rows much slower. These are the operators that torch.compile uses instead."""

import platform

import torch

_USUAL_ROWS = 16


def suits(dtype: torch.dtype, device: torch.device) -> bool:
    return (
        (dtype, device.type) == (torch.float32, "cpu")
        and platform.machine() == "x86_64"
        and all(
            hasattr(torch.ops.mkldnn, op) for op in ("_reorder_linear_weight", "_linear_pointwise")
        )
    )


def pack(matrix: torch.Tensor) -> torch.Tensor:
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
    return packed


def linear(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`matrix` may be packed or not."""
    y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return y
