"""`Draw`, for many rows at once. Nothing here waits for the device, or needs float64."""

from collections.abc import Sequence

import numpy as np
import torch

from umbel.backends.pytorch.devices import upload
from umbel.protocols import Draw

_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


def edit(x: torch.Tensor, draws: Sequence[Draw]) -> None:
    """In place, on [draws, vocabulary]. Each value stays finite, or is -inf for a ban."""
    device, size = x.device, x.shape[1]
    flat = x.view(-1)
    if any(counts := [len(draw.penalised) for draw in draws]):
        lists = [np.array(d.penalised, np.int64) + row * size for row, d in enumerate(draws)]
        at = upload(np.concatenate(lists), np.int64, device)
        penalty = upload(np.repeat([draw.penalty for draw in draws], counts), np.float32, device)
        old = flat[at]
        new = torch.where(old > 0, old / penalty, old * penalty).clamp(-_LARGEST, _LARGEST)
        flat[at] = torch.where(old.isneginf(), old, new)
    if amounts := _biases(draws, size):
        at = upload(list(amounts), np.int64, device)
        old, amount = flat[at], upload(list(amounts.values()), np.float32, device)
        new = (old + amount).clamp(-_LARGEST, _LARGEST)
        flat[at] = new.masked_fill(old.isneginf() | amount.isneginf(), -torch.inf)
    if any(draw.allowed is not None for draw in draws):
        count = -(-size // 8)
        masks = (b"\xff" * count if d.allowed is None else d.allowed[:count] for d in draws)
        packed = upload(np.frombuffer(b"".join(masks), np.uint8), np.uint8, device)
        bits = packed.view(len(draws), count, 1) & upload(1 << np.arange(8), np.uint8, device)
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
    values: torch.Tensor, ids: torch.Tensor, draws: Sequence[Draw], *, ordered: bool
) -> torch.Tensor:
    """Each row's winner among its candidates. Top-k and top-p need them `ordered`, best first."""
    device, width = values.device, values.shape[1]
    settings = [(min(max(1 / d.temperature, _SMALLEST), _LARGEST), d.top_p, d.min_p) for d in draws]
    scale, top_p, min_p = upload(settings, np.float32, device).T[..., None]
    scores = (values - values.amax(1, keepdim=True)) * scale
    dropped = scores < min_p.log()
    if ordered:
        last = upload([[min(d.top_k or width, width) - 1] for d in draws], np.int64, device)
        dropped |= (beyond := values < values.gather(1, last))
        mass = scores.exp().masked_fill(beyond, 0).cumsum(1)
        dropped[:, 1:] |= (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
    keys = upload(np.array([[d.key] for d in draws], np.uint64).view(np.int64), np.int64, device)
    scores = (scores + gumbel_noise(keys, ids)).masked_fill(dropped, -torch.inf)
    return ids.expand_as(values).gather(1, scores.argmax(1, keepdim=True))[:, 0]


def gumbel_noise(keys: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From SplitMix64, in signed integers: they wrap as unsigned ones do."""
    z = keys + (ids + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    # The winners have the smallest of these, and there float32 is at its finest.
    uniform = (_shifted(z ^ _shifted(z, 31), 12).float() + 0.5) * 2.0**-52
    return -(-(-uniform.clamp(max=1 - 2.0**-24)).log1p()).log()


def _shifted(z: torch.Tensor, bits: int) -> torch.Tensor:
    return (z >> bits) & ((1 << 64 - bits) - 1)


def _biases(draws: Sequence[Draw], size: int) -> dict[int, float]:
    """Summed by place, since a repeated index would be written once."""
    amounts: dict[int, float] = {}
    for row, draw in enumerate(draws):
        for token, amount in draw.bias:
            before = amounts.get(at := row * size + token, 0.0)
            banned = -np.inf in (before, amount)
            amounts[at] = -np.inf if banned else min(max(before + amount, -_LARGEST), _LARGEST)
    return amounts
