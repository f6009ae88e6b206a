"""All that happens to the residual stream between two products, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_ELEMENTS = 2048  # for one program, unless a single norm has more


class Scaling(NamedTuple):
    """A norm, with its tensors."""

    kind: str = ""  # "rms", "layer", or none at all
    epsilon: float = 0.0
    gain: torch.Tensor | None = None
    bias: torch.Tensor | None = None


@triton.jit
def _normed(x, KIND: tl.constexpr, epsilon, gain, bias, column, SIZE: tl.constexpr):
    """`x` is [lanes, columns], and zero past `SIZE`. So is the result."""
    inside = column < SIZE
    if KIND == "layer":
        x = tl.where(inside, x - (tl.sum(x, 1) / SIZE)[:, None], 0.0)
    if KIND != "":
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
    if gain is not None:
        x *= tl.load(gain + column, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x, residual, wide, narrow, rows, stride, factor,
    KIND: tl.constexpr, epsilon, gain, bias,
    NEXT_KIND: tl.constexpr, next_epsilon, next_gain, next_bias,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    row, column = lane // HEADS, tl.arange(0, BLOCK)[None, :]
    at, live = lane * SIZE + column, (row < rows) & (column < SIZE)
    y = tl.load(x + row * stride + lane % HEADS * SIZE + column, live, 0.0).to(tl.float32)
    y = _normed(y, KIND, epsilon, gain, bias, column, SIZE) * factor
    if residual is not None:
        y += tl.load(residual + at, live, 0.0).to(tl.float32)
    tl.store(wide + at, y, live)
    y = _normed(y, NEXT_KIND, next_epsilon, next_gain, next_bias, column, SIZE)
    tl.store(narrow + at, y, live)


def norm(
    x: torch.Tensor,
    size: int,
    first: Scaling,
    factor: float,
    residual: torch.Tensor | None,
    then: Scaling,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """y = residual + factor * first(x) in float32, and then(y) in `dtype`, for a product to read.

    The norms take `size` columns at a time.
    """
    wide, narrow = (x.new_empty(x.shape, dtype=each) for each in (torch.float32, dtype))
    heads, block = x.shape[1] // size, triton.next_power_of_2(size)
    lanes = max(_ELEMENTS // block, 1)
    _norm[(triton.cdiv(len(x) * heads, lanes),)](
        x, None if residual is None else residual.contiguous(), wide, narrow,
        len(x), x.stride(0), float(factor), *first, *then, heads, size, block, lanes,
        num_warps=min(block * lanes // 512, 16), enable_fp_fusion=False,
    )  # fmt: skip
    return wide, narrow
