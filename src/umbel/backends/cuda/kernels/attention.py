"""Attention over pages, for the planner's jobs.

A row's result is defined by its own sequence alone: an online softmax over each segment, in blocks
of keys at fixed positions, and then a fold of the segments in ascending order. A block or a segment
that the row does not see changes no bit. So neither does the job that a segment falls in, nor which
of the two kernels folds it.
"""

import torch
import triton
import triton.language as tl

from umbel.backends.cuda import planner
from umbel.backends.cuda.kernels.activations import tanh
from umbel.backends.cuda.planner import Reading
from umbel.model.ops import AttentionSpec

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0
_MERGED_ELEMENTS = 1024  # for one program


@triton.jit
def _fold(peak, mass, mixed, next_peak, next_mass, next_mixed):
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    mixed = tl.fma(mixed, old[:, None], next_mixed * new[:, None])
    return top, tl.fma(mass, old, next_mass * new), mixed


@triton.jit
def _nothing(LANES: tl.constexpr, BLOCK: tl.constexpr):
    peak, mass = tl.full((LANES,), _NO_SCORE, tl.float32), tl.zeros((LANES,), tl.float32)
    return peak, mass, tl.zeros((LANES, BLOCK), tl.float32)


@triton.jit
def _attend(
    queries, cache, numbers, header, reaches, tables, positions, peaks, masses, mixes,
    scale, cap, window, bias,
    FARTHEST: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A lane is one head of one row. The grid is fixed, so that one graph serves any batch."""
    tl.static_assert(SEGMENT % KEYS == 0)
    CHUNKS: tl.constexpr = (GROUP + LANES - 1) // LANES  # if 2 or more, a job has one row
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < SIZE
    for task in range(tl.program_id(0), tl.load(header) * KV_HEADS * CHUNKS, tl.num_programs(0)):
        job = numbers + tl.load(header + 1) + task // (KV_HEADS * CHUNKS) * 4
        members = numbers + tl.load(job)
        kv_head, lane = task // CHUNKS % KV_HEADS, task % CHUNKS * LANES + tl.arange(0, LANES)
        live, head = lane < tl.load(job + 1) * GROUP, kv_head * GROUP + lane % GROUP
        row = tl.load(members + lane // GROUP * 2, live, 0)
        query = (row.to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * SIZE + column
        q = tl.load(queries + query, live[:, None] & inside, 0.0)
        reach, position = tl.load(reaches + row, live, -1), tl.load(positions + row)
        table = numbers + tl.load(tables + tl.load(members))
        first, stop = tl.load(job + 2) * SEGMENT, tl.load(job + 3) * SEGMENT
        stop = tl.minimum(stop, tl.max(reach, 0) + 1)
        if window is not None:
            oldest = tl.min(tl.where(live, position, stop + window), 0) - window + 1
            first = tl.maximum(first, oldest) // KEYS * KEYS

        all_peak, all_mass, all_mixed = _nothing(LANES, BLOCK)
        for segment in range(first // SEGMENT * SEGMENT, stop, SEGMENT):
            peak, mass, mixed = _nothing(LANES, BLOCK)
            for start in range(
                tl.maximum(segment, first), tl.minimum(segment + SEGMENT, stop), KEYS
            ):
                key = start + tl.arange(0, KEYS)
                # What lies past the end may be a stale NaN, which a weight of 0 would not hide.
                held = (key < stop)[:, None] & inside
                slot = tl.load(table + key // PAGE, key < stop, 0).to(tl.int64) * PAGE + key % PAGE
                keys = cache + (slot * 2 * KV_HEADS + kv_head)[:, None] * SIZE + column
                scores = tl.dot(q, tl.trans(tl.load(keys, held, 0.0))) * scale
                if cap is not None:
                    scores = tanh(scores / cap) * cap
                if bias is not None:
                    distance = key[None, :] - position[:, None]
                    distance = tl.minimum(tl.maximum(distance, -FARTHEST), FARTHEST)
                    middle = head * (2 * FARTHEST + 1) + FARTHEST
                    scores += tl.load(bias + (middle[:, None] + distance)).to(tl.float32)
                seen = key[None, :] <= reach[:, None]
                if window is not None:
                    seen &= key[None, :] > position[:, None] - window
                scores = tl.where(seen, scores * _LOG2_E, -float("inf"))
                top = tl.maximum(peak, tl.max(scores, 1))
                shares, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
                values = tl.load(keys + KV_HEADS * SIZE, held, 0.0)
                mixed = tl.dot(shares.to(values.dtype), values, mixed * shrink[:, None])
                peak, mass = top, tl.fma(mass, shrink, tl.sum(shares, 1))
            all_peak, all_mass, all_mixed = _fold(all_peak, all_mass, all_mixed, peak, mass, mixed)

        part = tl.load(members + lane // GROUP * 2 + 1, live, 0).to(tl.int64)
        at = part * KV_HEADS * GROUP + head
        tl.store(peaks + at, all_peak, live)
        tl.store(masses + at, all_mass, live)
        tl.store(mixes + at[:, None] * SIZE + column, all_mixed, live[:, None] & inside)


@triton.jit(do_not_specialize=["rows"])
def _merge(
    part_starts, peaks, masses, mixes, sinks, y, rows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    row, head, column = lane // HEADS, lane % HEADS, tl.arange(0, BLOCK)[None, :]
    first = tl.load(part_starts + row, row < rows, 0)
    count = tl.load(part_starts + row + 1, row < rows, 0) - first
    peak, mass, mixed = _nothing(LANES, BLOCK)
    for index in range(tl.max(count, 0)):
        at, live = (first + index).to(tl.int64) * HEADS + head, index < count
        next_peak, next_mass = tl.load(peaks + at, live, _NO_SCORE), tl.load(masses + at, live, 0.0)
        held = live[:, None] & (column < SIZE)
        next_mixed = tl.load(mixes + at[:, None] * SIZE + column, held, 0.0)
        peak, mass, mixed = _fold(peak, mass, mixed, next_peak, next_mass, next_mixed)
    if sinks is not None:
        sink, one = tl.load(sinks + head) * _LOG2_E, tl.full((LANES,), 1.0, tl.float32)
        peak, mass, mixed = _fold(peak, mass, mixed, sink, one, tl.zeros_like(mixed))
    mixed /= tl.where(count > 0, mass, 1.0)[:, None]  # padding has no parts, and gets zeros
    tl.store(y + lane[:, None] * SIZE + column, mixed, (row < rows)[:, None] & (column < SIZE))


def rows_in_a_job(group: int, head_size: int) -> int:
    return max(_tile(head_size)[1] // group, 1)


def attend(
    queries: torch.Tensor,  # [rows, heads * head size]
    cache: torch.Tensor,  # [pages, slots, 2, KV heads, head size]
    reading: Reading[torch.Tensor],
    numbers: torch.Tensor,  # which the reading's offsets are in
    positions: torch.Tensor,
    spec: AttentionSpec,
    bias: torch.Tensor | None,  # [KV heads, group, distances]
    sinks: torch.Tensor | None,  # [heads]
    *,
    most_parts: int,
    programs: int,
) -> torch.Tensor:
    rows, (page, _, kv_heads, size) = len(queries), cache.shape[1:]
    heads, (block, lanes, keys) = queries.shape[1] // size, _tile(size)
    peaks, masses, mixes = (
        queries.new_empty(most_parts, heads, width, dtype=torch.float32) for width in (1, 1, size)
    )
    _attend[(programs,)](
        queries, cache, numbers, reading.header, reading.reaches, reading.tables, positions,
        peaks, masses, mixes, float(spec.scale), float(spec.cap) if spec.cap else None,
        min(spec.window, 1 << 30) if spec.window else None, bias, len(spec.buckets) // 2,
        kv_heads, heads // kv_heads, size, page, planner.SEGMENT, block, lanes, keys,
        num_stages=3, enable_fp_fusion=False,
        maxnreg=255,  # or the assembler may spill a few, to fit more programs on the card
    )  # fmt: skip
    y, lanes = torch.empty_like(queries), max(_MERGED_ELEMENTS // block, 1)
    _merge[(triton.cdiv(rows * heads, lanes),)](
        reading.part_starts, peaks, masses, mixes, sinks, y, rows, heads, size, block, lanes,
        enable_fp_fusion=False,
    )  # fmt: skip
    return y


def _tile(head_size: int) -> tuple[int, int, int]:
    """Columns, lanes and keys: what leaves room in the registers for a lane's two sums.

    The batch has no say, since the blocks of keys set the bits.
    """
    block = max(triton.next_power_of_2(head_size), 16)
    return block, 32 if block <= 128 else 16, 64 if block <= 64 else 32 if block <= 256 else 16
