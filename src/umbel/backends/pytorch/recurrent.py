"""Recurrent layers on torch tensors: all sequences together, a token at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from umbel.backends.pytorch.devices import upload
from umbel.protocols import NO_SLOT, Indices, StateSlots


class Scan(NamedTuple):
    """A step's sequences, the longest first, so that those with a token left are a prefix."""

    reads: torch.Tensor  # [sequences]: NO_SLOT, as an index, is the pool's last slot, of zeros
    # For each token: its rows, which of those save their state, and the slots that they save to.
    times: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
    places: torch.Tensor  # [rows]: where each is among the rows of all the times

    @classmethod
    def of(cls, starts: Indices, slots: StateSlots, device: torch.device) -> "Scan":
        lengths = np.diff(starts)
        order = np.argsort(-lengths, kind="stable")
        rows = [starts[order[: (lengths > time).sum()]] + time for time in range(lengths.max())]
        savers = [np.flatnonzero(slots.writes[each] != NO_SLOT) for each in rows]
        parts: list[NDArray[Any]] = [slots.reads[order], np.argsort(np.concatenate(rows))]
        for own, saving in zip(rows, savers, strict=True):
            parts += [own, saving, slots.writes[own[saving]]]
        numbers = upload(np.concatenate(parts), np.int64, device)
        reads, places, *rest = torch.split(numbers, [len(part) for part in parts])
        return cls(reads, list(zip(rest[::3], rest[1::3], rest[2::3], strict=True)), places)


def convolve(
    x: torch.Tensor,  # [rows, width]
    weight: torch.Tensor,  # [width, 1, taps]
    pool: torch.Tensor,  # [slots, taps - 1, width]
    scan: Scan,
) -> torch.Tensor:
    x, taps, state, outputs = x.float(), weight[:, 0].T, pool[scan.reads], []
    for rows, savers, slots in scan.times:
        window = torch.cat([state[: len(rows)], x[rows, None]], 1)
        outputs.append((window * taps).sum(1))
        state = window[:, 1:]
        if len(slots):
            pool[slots] = state[savers]
    return torch.cat(outputs)[scan.places]


def delta_rule(
    qkv: torch.Tensor,  # [rows, queries | keys | values]
    decays: torch.Tensor,  # [rows, heads]
    rates: torch.Tensor,
    key_heads: int,
    pool: torch.Tensor,  # [slots, heads, key size, value size]
    scan: Scan,
) -> torch.Tensor:
    _, heads, key_size, value_size = pool.shape
    keys = torch.unflatten(qkv[:, : 2 * key_heads * key_size].float(), 1, (-1, 1, key_size))
    keys = functional.rms_norm(keys, [key_size], None, 1e-6 / key_size) * key_size**-0.5  # L2
    q, k = keys.repeat_interleave(heads // key_heads, 1).chunk(2, 1)  # [rows, heads, 1, key size]
    v = torch.unflatten(qkv[:, -heads * value_size :], 1, (heads, 1, value_size))
    state, outputs = pool[scan.reads], []
    for rows, savers, slots in scan.times:
        state, key = state[: len(rows)].mul_(decays[rows, :, None, None]), k[rows]
        state.addcmul_(key.mT, (v[rows] - key @ state) * rates[rows, :, None, None])
        outputs.append(q[rows] @ state)
        if len(slots):
            pool[slots] = state[savers]
    return torch.cat(outputs)[scan.places].flatten(1) / math.sqrt(key_size)
