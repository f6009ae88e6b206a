"""Functions of one number, for other kernels' epilogues and on their own."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024
_CLAMP = tl.constexpr(7.0)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activated(x, KIND: tl.constexpr):
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)  # tl.maximum would hide a NaN
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "clamped_silu":
        x = tl.where(x > _CLAMP, _CLAMP, x)
        x = x * tl.sigmoid(1.702 * x)
    else:
        tl.static_assert(KIND == "", "no such activation")
    return x


@triton.jit
def gated(gate, up, KIND: tl.constexpr):
    if KIND == "clamped_silu":
        up = tl.where(up > _CLAMP, _CLAMP, tl.where(up < -_CLAMP, -_CLAMP, up)) + 1
    return activated(gate, KIND) * up


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    a, b, y, rows, a_stride, b_stride, limit,
    A_STEP: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = at // WIDTH, at % WIDTH
    x = tl.load(a + row * a_stride + column * A_STEP, row < rows).to(tl.float32)
    if b is None:
        x = activated(x / limit, KIND) * limit
    else:
        x = activated(x, KIND) * tl.load(b + row * b_stride + column, row < rows).to(tl.float32)
    tl.store(y + at, x, row < rows)


def multiply(a: torch.Tensor, b: torch.Tensor, kind: str | None) -> torch.Tensor:
    """kind(a) * b, in float32. `a` may have one column."""
    return _launch(a.expand(b.shape), b, kind or "", 1.0)


def cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return _launch(x, None, "tanh", float(limit))


def _launch(a: torch.Tensor, b: torch.Tensor | None, kind: str, limit: float) -> torch.Tensor:
    y = a.new_empty(a.shape, dtype=torch.float32)
    _multiply[(triton.cdiv(y.numel(), _BLOCK),)](
        a, b, y, len(a), a.stride(0), 0 if b is None else b.stride(0), limit,
        a.stride(1), a.shape[1], kind, _BLOCK, enable_fp_fusion=False,
    )  # fmt: skip
    return y
