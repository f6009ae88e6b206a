"""From a product to attention in one kernel: each head's norm, rotary, and the store."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_ELEMENTS = 1024  # for one program


class Heads(NamedTuple):
    """Queries, keys or values."""

    x: torch.Tensor  # [rows, heads * head size]
    epsilon: float | None = None  # of an RMS norm on each head, if there is one
    gain: torch.Tensor | None = None


class Turns(NamedTuple):
    """Of queries and keys."""

    cos: torch.Tensor  # [rows, frequencies]
    sin: torch.Tensor
    amplitude: float


@triton.jit
def _place_heads(
    block, x, epsilon, gain, stride, y, slots, cos, sin, amplitude, rows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    lane = block.to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    row, column = lane // HEADS, tl.arange(0, BLOCK)[None, :]
    head, live = x + row * stride + lane % HEADS * SIZE, (row < rows) & (column < SIZE)
    own = tl.load(head + column, live, 0.0).to(tl.float32)
    if epsilon is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        own *= scale
    if gain is not None:
        own *= tl.load(gain + column, column < SIZE)
    if HALF > 0:
        turned, is_low = column < 2 * HALF, column < HALF
        across = tl.where(is_low, column + HALF, column - HALF)
        other = tl.load(head + across, live & turned).to(tl.float32)
        if epsilon is not None:
            other *= scale
        if gain is not None:
            other *= tl.load(gain + across, turned)
        angle = row * HALF + column % HALF
        other *= tl.load(sin + angle, live)
        mixed = tl.fma(own, tl.load(cos + angle, live), tl.where(is_low, -other, other))
        own = tl.where(turned, mixed * amplitude, own)
    if slots is None:
        tl.store(y + lane * SIZE + column, own, live)
    else:
        slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
        tl.store(y + (slot * 2 * HEADS + lane % HEADS) * SIZE + column, own, live & (slot >= 0))


@triton.jit(do_not_specialize=["rows"])
def _place(
    q, q_epsilon, q_gain, q_stride, k, k_epsilon, k_gain, k_stride, v, v_epsilon, v_gain, v_stride,
    cos, sin, amplitude, queries, cache, slots, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The first programs take queries. Of the rest, the even take keys and the odd values."""
    block = tl.program_id(0) - tl.cdiv(rows * HEADS, LANES)
    if block < 0:
        if q is not None:
            _place_heads(
                tl.program_id(0), q, q_epsilon, q_gain, q_stride, queries, None,
                cos, sin, amplitude, rows, HEADS, SIZE, HALF, BLOCK, LANES,
            )  # fmt: skip
    elif k is not None:
        if block % 2 == 0:
            _place_heads(
                block // 2, k, k_epsilon, k_gain, k_stride, cache, slots,
                cos, sin, amplitude, rows, KV_HEADS, SIZE, HALF, BLOCK, LANES,
            )  # fmt: skip
        else:
            _place_heads(
                block // 2, v, v_epsilon, v_gain, v_stride, cache + KV_HEADS * SIZE, slots,
                cos, sin, amplitude, rows, KV_HEADS, SIZE, 0, BLOCK, LANES,
            )  # fmt: skip


def place(
    q: Heads | None,
    k: Heads | None,
    v: Heads | None,
    turns: Turns | None,
    cache: torch.Tensor,  # [pages, slots, 2, KV heads, head size]
    slots: torch.Tensor,  # [rows]: negative for padding, which is not stored
) -> torch.Tensor:
    """Stores the keys and values, and returns the queries in the cache's dtype."""
    rows, (kv_heads, size) = len(slots), cache.shape[3:]
    heads, block = q.x.shape[1] // size if q else 0, triton.next_power_of_2(size)
    lanes, queries = max(_ELEMENTS // block, 1), cache.new_empty(rows, heads * size)
    stores = 2 * triton.cdiv(rows * kv_heads, lanes) if k else 0
    roles = [(*each, each.x.stride(0)) if each else (None,) * 4 for each in (q, k, v)]
    _place[(triton.cdiv(rows * heads, lanes) + stores,)](
        *roles[0], *roles[1], *roles[2], *(turns or (None,) * 3), queries if q else None, cache,
        slots, rows, heads, kv_heads, size, turns.cos.shape[1] if turns else 0, block, lanes,
        enable_fp_fusion=False,
        maxnreg=255,  # or the assembler may spill a few, to fit more programs on the card
    )  # fmt: skip
    return queries
