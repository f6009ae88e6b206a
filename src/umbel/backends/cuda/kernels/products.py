"""Products with a matrix, or with each row's expert, and all that follows one in the same kernel.

An output is one chain of sums along the inputs, which nothing splits. So its bits should not depend
on the tile, and the tile is free to depend on the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from umbel.backends.cuda.kernels.activations import activated, gated


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # inputs that a stage of the pipeline holds
    warps: int
    stages: int
    registers: int | None = None  # the most for a thread, if the assembler is not to choose


# The largest first. Each fits in 99 KiB, which is the least shared memory since Ampere.
# Left to choose, the assembler spills in the thin ones. At 168 registers, three programs fit.
TILINGS: Sequence[Tiling] = (
    Tiling(128, 128, 64, 8, 3),
    Tiling(64, 64, 64, 4, 4),
    Tiling(64, 32, 128, 4, 4),
    Tiling(16, 32, 256, 4, 4, 168),
    Tiling(16, 16, 128, 2, 7, 168),
)
_ENOUGH_PROGRAMS = 120  # about one for each multiprocessor of a large card


class Affine(NamedTuple):
    """With experts, each has one more axis in front."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


class Groups(NamedTuple):
    """Each expert's picks. A pick is numbered row * top_k + rank."""

    counts: torch.Tensor  # [experts]
    picks: torch.Tensor  # [experts, rows]: the first `count` of each are set
    top_k: int


@triton.jit(do_not_specialize=["rows"])
def _product(
    x, weight, bias, gate, gate_bias, residual, y, counts, picks,
    rows, outputs, inputs, weight_stride, gate_stride,
    ACTIVATION: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    PICKS_A_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    if counts is None:
        expert = 0
        row = block * ROWS + tl.arange(0, ROWS)
        live = row < rows
    else:  # the experts' blocks of rows lie end to end
        each = tl.arange(0, EXPERT_BLOCK)
        blocks = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS)
        passed = tl.cumsum(blocks, 0) <= block
        expert = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
        if expert >= EXPERTS:
            return
        place = (block - tl.sum(tl.where(passed, blocks, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = place < tl.load(counts + expert)
        row = tl.load(picks + expert * rows + place, live, 0)

    column, k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    inside = column < outputs
    xs = x + (row // PICKS_A_ROW).to(tl.int64)[:, None] * inputs + k[None, :]
    offsets = column.to(tl.int64)[None, :] * inputs + k[:, None]
    weights = weight + expert * weight_stride + offsets
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if gate is not None:
        gates = gate + expert * gate_stride + offsets
        gate_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, DEPTH):
        left = k < inputs - start
        a = tl.load(xs + start, live[:, None] & left[None, :], 0.0)
        held = left[:, None] & inside[None, :]
        total = tl.dot(a, tl.load(weights + start, held, 0.0), total, input_precision="tf32")
        if gate is not None:
            gate_total = tl.dot(a, tl.load(gates + start, held, 0.0), gate_total)

    if bias is not None:
        total += tl.load(bias + expert * outputs + column, inside).to(tl.float32)[None, :]
    if gate_bias is not None:
        gate_total += tl.load(gate_bias + expert * outputs + column, inside).to(tl.float32)[None, :]
    total = activated(total, ACTIVATION) if gate is None else gated(gate_total, total, ACTIVATION)
    at, kept = (
        row.to(tl.int64)[:, None] * outputs + column[None, :],
        live[:, None] & inside[None, :],
    )
    if residual is not None:
        total += tl.load(residual + at, kept).to(tl.float32)
    tl.store(y + at, total, kept)


def product(
    x: torch.Tensor,
    affine: Affine,
    *,
    gate: Affine | None = None,
    activation: str = "",
    residual: torch.Tensor | None = None,
    groups: Groups | None = None,
    dtype: torch.dtype = torch.float32,
    tilings: Sequence[Tiling] = TILINGS,
) -> torch.Tensor:
    """activation(affine(x)) + residual, or with a gate, activation(gate(x)) * affine(x).

    With `groups` the result has a row for each pick, and `x` one for each pick or each token.
    Float32 operands, which are for values past float16's range, are multiplied as TF32.
    """
    outputs, inputs = affine.weight.shape[-2:]
    experts, rows = groups.picks.shape if groups else (1, len(x))
    total = rows * groups.top_k if groups else rows
    used = min(experts, total)
    tiling = _tiling_for(tilings, triton.cdiv(total, used), outputs * used * (2 if gate else 1))
    # Two matrices, or wider numbers, must fit in the same registers and shared memory.
    columns = max(tiling.columns // 2, 16) if gate else tiling.columns
    depth = tiling.depth * 2 // x.element_size()
    blocks = used + (total - used) // tiling.rows  # the most that the experts can need between them
    y = x.new_empty(total, outputs, dtype=dtype)
    _product[blocks, triton.cdiv(outputs, columns)](
        x.contiguous(), *affine, *(gate or (None, None)),
        None if residual is None else residual.contiguous(), y,
        *(groups[:2] if groups else (None, None)), rows, outputs, inputs,
        *(each.weight.stride(0) if groups and each else 0 for each in (affine, gate)),
        activation, experts, triton.next_power_of_2(experts), total // len(x),
        tiling.rows, columns, depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False,
        maxnreg=tiling.registers,
    )  # fmt: skip
    return y


def _tiling_for(tilings: Sequence[Tiling], rows: int, columns: int) -> Tiling:
    """The largest that is at least half full and keeps the card busy."""
    for tiling in tilings:
        programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns)
        if tiling.rows <= max(2 * rows, tilings[-1].rows) and programs >= _ENOUGH_PROGRAMS:
            return tiling
    return tilings[-1]
