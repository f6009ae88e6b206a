"""Recurrent layers on torch tensors, a run of tokens at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from umbel.backends.pytorch.devices import upload
from umbel.model.ops import ConvSpec, DeltaSpec, KVSpec, StateSpec
from umbel.protocols import NO_SLOT, Indices, StateSlots

_LONGEST_RUN = 64  # the delta rule's work for a token grows with it


class Runs(NamedTuple):
    """Of one length, from different sequences."""

    sequences: torch.Tensor  # [runs]
    rows: torch.Tensor  # [runs, tokens]
    savers: torch.Tensor  # which of them save their last state
    slots: torch.Tensor  # and where


class Scan(NamedTuple):
    """A step's sequences, cut where a state is saved."""

    reads: torch.Tensor  # [sequences]: NO_SLOT, as an index, is the pool's last slot, of zeros
    turns: list[Runs]
    places: torch.Tensor  # [rows]: where each is among the rows of all the turns

    @classmethod
    def of(cls, starts: Indices, slots: StateSlots, device: torch.device) -> "Scan":
        alike, saved = defaultdict(list), np.flatnonzero(slots.writes != NO_SLOT) + 1
        for sequence, (start, stop) in enumerate(pairwise(starts.tolist())):
            inner = saved[slice(*np.searchsorted(saved, [start, stop]))].tolist()
            cuts = sorted({*range(start, stop, _LONGEST_RUN), *inner, stop})
            for turn, (first, last) in enumerate(pairwise(cuts)):
                alike[turn, last - first].append((sequence, first))
        parts = []
        for (_, length), runs in sorted(alike.items()):
            sequences, firsts = np.transpose(runs)
            rows = firsts[:, None] + np.arange(length)
            savers = np.flatnonzero(slots.writes[rows[:, -1]] != NO_SLOT)
            parts += [sequences, rows, savers, slots.writes[rows[savers, -1]]]
        parts += [slots.reads, np.argsort(np.concatenate(parts[1::4], axis=None))]
        numbers = upload(np.concatenate(parts, axis=None), np.int64, device)
        pieces = zip(torch.split(numbers, [part.size for part in parts]), parts, strict=True)
        *rest, reads, places = (piece.view(part.shape) for piece, part in pieces)
        return cls(reads, [Runs(*rest[at : at + 4]) for at in range(0, len(rest), 4)], places)

    def run(
        self,
        pool: torch.Tensor,
        advance: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        """`advance` takes states and rows, and gives [runs, tokens, width] and the new states."""
        states, outputs = pool[self.reads], []
        for runs in self.turns:
            is_all = len(runs.sequences) == len(states)  # states are large, so spare two copies
            output, after = advance(states if is_all else states[runs.sequences], runs.rows)
            states = after if is_all else states.index_copy_(0, runs.sequences, after)
            pool[runs.slots] = after if len(runs.savers) == len(after) else after[runs.savers]
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs)[self.places]


class RecurrentOps:
    """The part of `Ops` that the Triton kernels leave to PyTorch."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        caches: Mapping[KVSpec | StateSpec, torch.Tensor],
        scan: Scan | None,
    ) -> None:
        self._tensors, self._caches, self._scan = tensors, caches, scan

    def convolve(self, x: torch.Tensor, spec: ConvSpec) -> torch.Tensor:
        assert self._scan
        y = _convolve(x, self._tensors[spec.weight.name], self._caches[spec.state], self._scan)
        y = y + self._tensors[spec.bias.name] if spec.bias else y
        return functional.silu(y) if spec.silu else y

    def delta_rule(
        self, qkv: torch.Tensor, a: torch.Tensor, b: torch.Tensor, spec: DeltaSpec
    ) -> torch.Tensor:
        assert self._scan
        steps = functional.softplus(a + self._tensors[spec.offset.name])
        gates = -self._tensors[spec.log_rate.name].exp() * steps, b.float().sigmoid()
        return _delta_rule(qkv, *gates, spec, self._caches[spec.state], self._scan)


def _convolve(
    x: torch.Tensor,  # [rows, width]
    weight: torch.Tensor,  # [width, 1, taps]
    pool: torch.Tensor,  # [slots, taps - 1, width]
    scan: Scan,
) -> torch.Tensor:
    def advance(state: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, count = torch.cat([state, x[rows].float()], 1), rows.shape[1]
        output = inputs[:, :count] * weight[:, 0, 0]
        for tap in range(1, weight.shape[2]):
            output.addcmul_(inputs[:, tap : tap + count], weight[:, 0, tap])
        return output, inputs[:, count:]

    return scan.run(pool, advance)


def _delta_rule(
    qkv: torch.Tensor,  # [rows, queries | keys | values]
    log_decays: torch.Tensor,  # [rows, heads]
    rates: torch.Tensor,
    spec: DeltaSpec,
    pool: torch.Tensor,  # [slots, heads, key size, value size]
    scan: Scan,
) -> torch.Tensor:
    _, heads, key_size, value_size = pool.shape
    both = torch.unflatten(qkv[:, : 2 * spec.key_heads * key_size].float(), 1, (-1, key_size))
    both = functional.rms_norm(both, [key_size], None, 1e-6 / key_size) * key_size**-0.5  # L2
    group = heads // spec.key_heads
    queries, keys = (
        each.repeat(1, group, 1) if spec.tiled else each.repeat_interleave(group, 1)
        for each in both.chunk(2, 1)
    )
    values = torch.unflatten(qkv[:, -heads * value_size :], 1, (heads, value_size))
    inputs = queries, keys, values, log_decays[..., None], rates[..., None]

    def advance(state: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A token's change to the state is linear in the changes before it, so one triangular
        system gives them all."""
        q, k, v, steps, rate = (x[rows].transpose(1, 2) for x in inputs)  # [runs, heads, tokens, _]
        logs = steps.cumsum(2)
        from_start, between = logs.exp(), (logs - logs.mT).clamp(max=0).exp().tril()
        changes = rate * (v - from_start * (k @ state))
        if rows.shape[1] > 1:
            overlaps = rate * between * (k @ k.mT)
            changes = torch.linalg.solve_triangular(
                overlaps, changes, upper=False, unitriangular=True
            )
        output = from_start * (q @ state) + (between * (q @ k.mT)) @ changes
        added = (k.mT * between[:, :, -1:]) @ changes
        return output.transpose(1, 2).flatten(2), added.addcmul_(state, from_start[:, :, -1:])

    return scan.run(pool, advance) / math.sqrt(key_size)
