"""Copies of pages, in all layers at once."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit(do_not_specialize=["pages", "count"])
def _copy(pool, copies, pages, count, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """A program has the same piece of every page, so a copy sees all those before it."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.program_id(1).to(tl.int64) * pages
    for index in range(count):
        origin, target = tl.load(copies + 2 * index), tl.load(copies + 2 * index + 1)
        piece = tl.load(pool + (first + origin) * PAGE + at, at < PAGE)
        tl.store(pool + (first + target) * PAGE + at, piece, at < PAGE)
        tl.debug_barrier()


def copy_pages(pool: torch.Tensor, copies: torch.Tensor) -> None:
    """`pool` is [layers, pages, ...]. `copies` has pairs of from and to, in order."""
    layers, pages = pool.shape[:2]
    size = pool.stride(1)
    _copy[triton.cdiv(size, _BLOCK), layers](
        pool, copies, pages, len(copies) // 2, size, _BLOCK, enable_fp_fusion=False
    )
