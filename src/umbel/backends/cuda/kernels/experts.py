"""Around the experts' products: which a row picks, which rows each has, and the sum of a row's."""

import torch
import triton
import triton.language as tl

from umbel.backends.cuda.kernels.products import Groups

_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits, scales, chosen, shares, rows,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (expert < EXPERTS)
    scores = tl.load(logits + row * EXPERTS + expert, live, -float("inf")).to(tl.float32)
    # Picks become addresses, so even a row of NaNs must make `TOP_K` real and distinct ones.
    ordered = tl.where(scores == scores, scores, -float("inf"))
    rank = tl.full((LANES, BLOCK), TOP_K, tl.int32)
    for turn in range(TOP_K):
        free = live & (rank == TOP_K)
        best = tl.max(tl.where(free, ordered, -float("inf")), 1)[:, None]
        winner = tl.min(tl.where(free & (ordered == best), expert, BLOCK), 1)[:, None]
        rank = tl.where(expert == winner, turn, rank)
    picked = rank < TOP_K
    weights = tl.exp(scores - tl.max(ordered, 1)[:, None])
    if RENORMALISE:
        weights = tl.where(picked, weights, weights * 0)  # which keeps a NaN
    weights /= tl.sum(weights, 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + expert, expert < EXPERTS)
    tl.store(chosen + row * TOP_K + rank, tl.broadcast_to(expert, (LANES, BLOCK)), picked)
    tl.store(shares + row * TOP_K + rank, weights, picked)


@triton.jit(do_not_specialize=["rows"])
def _group(chosen, counts, picks, rows, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * TOP_K, BLOCK):
        pick = start + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pick, pick < rows * TOP_K, -1) == expert
        place = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(picks + expert * rows + place, pick, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _mix(results, shares, y, rows, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, total = at // WIDTH, tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pick = row * TOP_K + rank
        result = tl.load(results + pick * WIDTH + at % WIDTH, row < rows)
        total = tl.fma(result, tl.load(shares + pick, row < rows), total)
    tl.store(y + at, total, row < rows)


def route(
    logits: torch.Tensor, top_k: int, renormalise: bool, scales: torch.Tensor | None
) -> tuple[Groups, torch.Tensor]:
    """With the picks' weights: [rows, top_k], best first. The lower expert wins a tie."""
    rows, experts = logits.shape
    chosen, counts, picks = (
        logits.new_empty(shape, dtype=torch.int32)
        for shape in ((rows, top_k), (experts,), (experts, rows))
    )
    shares, block = torch.empty_like(chosen, dtype=torch.float32), triton.next_power_of_2(experts)
    lanes = max(_BLOCK // 2 // block, 1)
    _route[(triton.cdiv(rows, lanes),)](
        logits.contiguous(), scales, chosen, shares, rows, experts, top_k, renormalise, block,
        lanes, enable_fp_fusion=False,
    )  # fmt: skip
    _group[(experts,)](chosen, counts, picks, rows, top_k, _BLOCK, enable_fp_fusion=False)
    return Groups(counts, picks, top_k), shares


def mix(results: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """A row's experts are added best first, however they were grouped to multiply them."""
    (rows, top_k), width = shares.shape, results.shape[1]
    y = results.new_empty(rows, width)
    _mix[(triton.cdiv(y.numel(), _BLOCK),)](
        results, shares, y, rows, top_k, width, _BLOCK, enable_fp_fusion=False
    )
    return y
