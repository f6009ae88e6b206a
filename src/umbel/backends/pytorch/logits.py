"""Logits on a device. Requests of a kind are served together, and all results come back in one
transfer."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.backends.pytorch.devices import memory_for, upload
from umbel.protocols import NO_TOKEN, Edits, SamplerOutput, SamplingBatch, SamplingParams

_SLACK = 32  # a shortlist has so many more tokens than it must, for the ties at its cut
_ELEMENTS = 1 << 24  # of the rows that are worked on at once

# Work for some requests. It yields a row of float32 for each, which holds any token id exactly, and
# is resumed with those rows once they have reached the host.
_Stages: TypeAlias = Generator[torch.Tensor, NDArray[np.float32], None]
_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


class TorchLogits(NamedTuple):
    rows: torch.Tensor  # [rows, vocabulary], in float32

    def sample(self, batch: SamplingBatch) -> SamplerOutput:
        way_out = "Lower cache_memory, to leave more for the work"
        with torch.inference_mode(), memory_for("choosing tokens", self.rows.device, way_out):
            sampling = _Sampling(self.rows, batch)
            sampling.run(range(len(batch.rows)), _SLACK)
            if sampling.cut_short.any():  # more tokens tie than a shortlist holds, which is rare
                sampling.run(np.flatnonzero(sampling.cut_short).tolist(), self.rows.shape[1])
        return sampling.output


class _Sampling:
    def __init__(self, logits: torch.Tensor, batch: SamplingBatch) -> None:
        self._logits, self._batch, count = logits, batch, len(batch.rows)
        self._size, self._slack = logits.shape[1], 0
        floats = [np.nan] * count
        self.output = SamplerOutput(
            list(batch.targets), floats, floats.copy(), [()] * count, [()] * count, [None] * count
        )
        self.cut_short = np.zeros(count, bool)

    def run(self, requests: Iterable[int], slack: int) -> None:
        self._slack = slack
        teams: defaultdict[tuple[Callable[..., _Stages], object], list[int]] = defaultdict(list)
        for i in requests:
            params = self._batch.params[i]
            teams[self._score, None].append(i)  # first, since the others need its normalisers
            if params.top_logprobs:
                teams[self._top, params.top_logprobs.bit_length()].append(i)
            if params.keep_row:
                teams[self._copy, None].append(i)
            elif params.candidates and self._batch.targets[i] == NO_TOKEN:
                teams[self._rank, params.candidates.bit_length()].append(i)
            elif self._batch.targets[i] == NO_TOKEN:
                kind = params.temperature > 0, params.top_k > 0, params.top_p < 1
                teams[self._draw, kind].append(i)
        most, started, results = max(_ELEMENTS // self._size, 1), [], []
        for (work, _), team in teams.items():
            for part in (team[start : start + most] for start in range(0, len(team), most)):
                rows = upload([self._batch.rows[i] for i in part], np.int64, self._logits.device)
                started.append(work(self._logits.index_select(0, rows), part))
                results.append(next(started[-1]))
        values = torch.cat([result.flatten() for result in results]).cpu().numpy()
        blocks = np.split(values, list(accumulate(result.numel() for result in results)))
        for stages, result, block in zip(started, results, blocks, strict=False):
            with suppress(StopIteration):
                stages.send(block.reshape(result.shape))

    # Each of these gets a copy of its requests' logits, and lets go of it before it yields.

    def _score(self, x: torch.Tensor, part: list[int]) -> _Stages:
        targets = upload([[max(self._batch.targets[i], 0)] for i in part], np.int64, x.device)
        logits, peak = x.gather(1, targets), x.amax(1, keepdim=True)
        x = torch.cat([peak, x.sub_(peak).exp_().sum(1, keepdim=True).log(), logits], 1)
        for i, (highest, rest, logit) in zip(part, (yield x).tolist(), strict=True):
            self.output.log_normalisers[i] = highest + rest
            if self._batch.targets[i] != NO_TOKEN:
                self.output.logprobs[i] = logit - (highest + rest)

    def _copy(self, x: torch.Tensor, part: list[int]) -> _Stages:
        for i, row in zip(part, (yield x), strict=True):
            self.output.rows[i] = row.copy()

    def _top(self, x: torch.Tensor, part: list[int]) -> _Stages:
        counts = [self._batch.params[i].top_logprobs for i in part]
        x = _with_ids(*best_first(x, max(counts) + self._slack))
        for i, count, table in zip(part, counts, (yield x).tolist(), strict=True):
            if np.isfinite(shift := self.output.log_normalisers[i]):
                self.output.top[i] = [(int(token), logit - shift) for token, logit in table[:count]]
                self.cut_short[i] |= len(table) < self._size and table[count - 1][1] == table[-1][1]

    def _rank(self, x: torch.Tensor, part: list[int]) -> _Stages:
        counts = [self._batch.params[i].candidates for i in part]
        values, ids = best_first(self._edited(x.log_softmax(1), part), max(counts) + self._slack)
        x = _with_ids(values, ids, x.gather(1, ids))
        for i, count, table in zip(part, counts, (yield x).tolist(), strict=True):
            if np.isfinite(shift := self.output.log_normalisers[i]):
                kept = (entry for entry in table[:count] if entry[1] > -np.inf)
                self.output.candidates[i] = [(int(t), value, raw - shift) for t, value, raw in kept]
                tied = table[count - 1][1] == table[-1][1] > -np.inf
                self.cut_short[i] |= len(table) < self._size and tied

    def _draw(self, x: torch.Tensor, part: list[int]) -> _Stages:
        x = self._winners(x, part)
        for i, (token, logit, value, tied) in zip(part, (yield x).tolist(), strict=True):
            if value > -np.inf and np.isfinite(shift := self.output.log_normalisers[i]):
                self.output.tokens[i], self.output.logprobs[i] = int(token), logit - shift
                self.cut_short[i] |= bool(tied)

    def _winners(self, x: torch.Tensor, part: list[int]) -> torch.Tensor:
        """[requests, 4]: token, its logit, the highest edited logit, and a tie at the list's end"""
        batch, size, device = self._batch, self._size, x.device
        params, edited = [batch.params[i] for i in part], self._edited(x.clone(), part)
        first, tied = params[0], x.new_zeros(len(x))
        if first.temperature == 0:
            tokens = edited.argmax(1)
        else:
            noise = np.array([[batch.seeds[i], batch.steps[i]] for i in part], np.uint64)
            keys = mix(*upload(noise.view(np.int64), np.int64, device).T[..., None])
            if first.top_k or first.top_p < 1:
                width = min(max(each.top_k or size for each in params) + self._slack, size)
                values, ids = best_first(edited, width)
                tokens = race(values, ids, params, keys, ordered=True)
                if width < size:
                    lasts = upload([[p.top_k - 1] for p in params], np.int64, device)
                    cuts = values.gather(1, lasts)
                    tied = ((cuts == values[:, -1:]) & (cuts > -np.inf))[:, 0].float()
            else:
                ids = torch.arange(size, device=device)
                tokens = race(edited, ids, params, keys, ordered=False)
        logits = x.gather(1, tokens[:, None])[:, 0]
        return torch.stack([tokens.float(), logits, edited.amax(1), tied], 1)

    def _edited(self, x: torch.Tensor, part: list[int]) -> torch.Tensor:
        batch, none = self._batch, Edits()
        edit(x, [batch.params[i] for i in part], [batch.edits[i] or none for i in part])
        return x


def _with_ids(values: torch.Tensor, ids: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
    """[requests, tokens, fields], with the id first"""
    return torch.stack([ids.float(), values, *more], 2)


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
    scales = (min(max(1 / p.temperature, _SMALLEST), _LARGEST) for p in params)
    settings = [(scale, p.top_p, p.min_p) for scale, p in zip(scales, params, strict=True)]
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
