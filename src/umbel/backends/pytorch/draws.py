"""Sampling, for many rows at once. Nothing here waits for the device, or needs float64 on it."""

from collections.abc import Sequence

import numpy as np
import torch

from umbel.backends.pytorch.devices import upload
from umbel.protocols import Edits, SamplingParams

_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


def edit(x: torch.Tensor, params: Sequence[SamplingParams], edits: Sequence[Edits]) -> None:
    """In place, on [rows, vocabulary]. Each value stays finite, or is -inf for a ban."""
    device, size, flat = x.device, x.shape[1], x.view(-1)
    firsts, pairs = np.arange(len(params)) * size, list(zip(params, edits, strict=True))
    lists = [each.penalised(own) for each, own in pairs]
    if any(counts := [len(tokens) for tokens in lists]):
        at = upload(np.concatenate(lists) + firsts.repeat(counts), np.int64, device)
        penalties = np.repeat([each.repetition_penalty for each in params], counts)
        penalty = upload(penalties, np.float32, device)
        old = flat[at]
        new = torch.where(old > 0, old / penalty, old * penalty).clamp(-_LARGEST, _LARGEST)
        flat[at] = torch.where(old.isneginf(), old, new)
    biases = [each.biases(own) for each, own in pairs]
    if any(counts := [len(tokens) for tokens, _ in biases]):
        # Summed by place, since a repeated index would be written once.
        tokens, amounts = np.concatenate([np.stack(pair) for pair in biases], 1)
        places, which = np.unique(tokens + firsts.repeat(counts), return_inverse=True)
        sums = np.bincount(which, amounts.clip(-_LARGEST, _LARGEST)).clip(-_LARGEST, _LARGEST)
        sums[which[amounts == -np.inf]] = -np.inf
        at = upload(places, np.int64, device)
        old, amount = flat[at], upload(sums, np.float32, device)
        new = (old + amount).clamp(-_LARGEST, _LARGEST)
        flat[at] = new.masked_fill(old.isneginf() | amount.isneginf(), -torch.inf)
    if any(masks := [own.allowed or each.allowed for each, own in pairs]):
        count = -(-size // 8)
        joined = b"".join(mask[:count] if mask else b"\xff" * count for mask in masks)
        packed = upload(np.frombuffer(joined, np.uint8), np.uint8, device)
        bits = packed.view(len(masks), count, 1) & upload(1 << np.arange(8), np.uint8, device)
        x.masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)


def best_first(x: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and ids, with ties by id. Of the tokens that tie with the last, any may be missing."""
    if width >= x.shape[1]:
        values, ids = x.sort(stable=True, descending=True)
        return values, ids
    ids = x.topk(width, sorted=False).indices.sort().values
    values, order = x.gather(1, ids).sort(stable=True, descending=True)
    return values, ids.gather(1, order)


def race(
    values: torch.Tensor,
    ids: torch.Tensor,
    params: Sequence[SamplingParams],
    keys: torch.Tensor,
    *,
    ordered: bool,
) -> torch.Tensor:
    """Each row's winner among its candidates. Top-k and top-p need them `ordered`, best first."""
    device, width = values.device, values.shape[1]
    settings = [
        (min(max(1 / p.temperature, _SMALLEST), _LARGEST), p.top_p, p.min_p) for p in params
    ]
    scale, top_p, min_p = upload(settings, np.float32, device).T[..., None]
    scores = (values - values.amax(1, keepdim=True)) * scale
    dropped = scores < min_p.log()
    if ordered:
        last = upload([[min(p.top_k or width, width) - 1] for p in params], np.int64, device)
        dropped |= (beyond := values < values.gather(1, last))
        mass = scores.exp().masked_fill(beyond, 0).cumsum(1)
        dropped[:, 1:] |= (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
    scores = (scores + gumbel_noise(keys, ids)).masked_fill(dropped, -torch.inf)
    return ids.expand_as(values).gather(1, scores.argmax(1, keepdim=True))[:, 0]


def mix(states: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """SplitMix64, in signed integers: they wrap as unsigned ones do."""
    z = states + (numbers + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shifted(z, 31)


def gumbel_noise(keys: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    # The winners have the smallest of these, and there float32 is at its finest.
    uniform = (_shifted(mix(keys, ids), 12).float() + 0.5) * 2.0**-52
    return -(-(-uniform.clamp(max=1 - 2.0**-24)).log1p()).log()


def _shifted(z: torch.Tensor, bits: int) -> torch.Tensor:
    return (z >> bits) & ((1 << 64 - bits) - 1)
