"""Logits on a device. Queries of a kind are answered together, and all answers come back in one
transfer."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from umbel.backends.pytorch.devices import memory_for, upload
from umbel.backends.pytorch.draws import best_first, edit, race
from umbel.protocols import Candidate, Draw, Query, Reading, Row

_SLACK = 32  # a shortlist has so many more tokens than it must, for the ties at its cut
_ELEMENTS = 1 << 24  # of the rows that are worked on at once


class TorchLogits(NamedTuple):
    rows: torch.Tensor  # [rows, vocabulary], in float32

    def read(self, queries: Sequence[tuple[int, Query]]) -> list[Reading]:
        if not queries:
            return []
        way_out = "Lower cache_memory, to leave more for the work"
        with torch.inference_mode(), memory_for("choosing tokens", self.rows.device, way_out):
            notes = _answer(self.rows, queries, _SLACK)
            # Rarely, more tokens tie than the shortlist holds.
            if again := [index for index, note in enumerate(notes) if note.cut_short]:
                whole = _answer(self.rows, [queries[index] for index in again], self.rows.shape[1])
                for index, note in zip(again, whole, strict=True):
                    notes[index] = note
        return [note.reading() for note in notes]


@dataclass(slots=True)
class _Note:
    """A query, and what has been learnt for it. Logits are raw."""

    row: int
    query: Query
    normaliser: float = math.nan
    token: int | None = None
    logit: float = math.nan
    top: list[tuple[int, float]] = field(default_factory=list)
    ranked: list[Candidate] = field(default_factory=list)
    copy: Row | None = None
    cut_short: bool = False

    @property
    def draw(self) -> Draw:
        return self.query.draw or Draw()

    def reading(self) -> Reading:
        shift = self.normaliser
        if not math.isfinite(shift):
            return Reading(self.query.target, math.nan, shift, row=self.copy)
        top = [(token, logit - shift) for token, logit in self.top]
        ranked = [(token, value, logit - shift) for token, value, logit in self.ranked]
        return Reading(self.token, self.logit - shift, shift, top, self.copy, ranked)


# A task gives a row of float32 for each note, which holds any token id exactly, and a function
# that files such a row once it has reached the host.
_Result: TypeAlias = tuple[torch.Tensor, Callable[[_Note, Any], None]]
_Task: TypeAlias = Callable[[torch.Tensor, list[_Note], int], _Result]


def _answer(logits: torch.Tensor, queries: Sequence[tuple[int, Query]], slack: int) -> list[_Note]:
    notes = [_Note(*query) for query in queries]
    teams: defaultdict[tuple[_Task, object], list[_Note]] = defaultdict(list)
    for note in notes:
        query, draw = note.query, note.draw
        teams[_score, None].append(note)
        if query.keep_row:
            teams[_copy, None].append(note)
        if query.top:
            teams[_top, query.top.bit_length()].append(note)
        if query.draw and query.ranked:
            teams[_rank, query.ranked.bit_length()].append(note)
        elif query.draw:
            teams[_draw, (draw.temperature > 0, draw.top_k > 0, draw.top_p < 1)].append(note)
    count, parts, results = max(_ELEMENTS // logits.shape[1], 1), [], []
    for (task, _), team in teams.items():
        for part in (team[start : start + count] for start in range(0, len(team), count)):
            rows = upload([note.row for note in part], np.int64, logits.device)
            parts.append(part)
            results.append(task(logits.index_select(0, rows), part, slack))
    values = torch.cat([result.flatten() for result, _ in results]).cpu().numpy()
    ends = list(accumulate(result.numel() for result, _ in results))
    for part, (_, file), block in zip(parts, results, np.split(values, ends[:-1]), strict=True):
        for note, row in zip(part, block.reshape(len(part), -1), strict=True):
            file(note, row)
    return notes


def _score(x: torch.Tensor, notes: list[_Note], slack: int) -> _Result:
    def file(note: _Note, row: Any) -> None:
        peak, rest, logit = row.tolist()
        note.normaliser = peak + rest
        if note.query.target is not None:
            note.token, note.logit = note.query.target, logit

    targets = upload([[note.query.target or 0] for note in notes], np.int64, x.device)
    logits, peak = x.gather(1, targets), x.amax(1, keepdim=True)
    return torch.cat([peak, x.sub_(peak).exp_().sum(1, keepdim=True).log(), logits], 1), file


def _copy(x: torch.Tensor, notes: list[_Note], slack: int) -> _Result:
    def file(note: _Note, row: Any) -> None:
        note.copy = row.copy()

    return x, file


def _top(x: torch.Tensor, notes: list[_Note], slack: int) -> _Result:
    def file(note: _Note, row: Any) -> None:
        (logits, ids), count = row.reshape(2, -1), note.query.top
        note.top = list(zip(map(int, ids[:count]), logits[:count].tolist(), strict=True))
        note.cut_short |= len(ids) < size and logits[count - 1] == logits[-1]

    size = x.shape[1]
    logits, ids = best_first(x, max(note.query.top for note in notes) + slack)
    return torch.cat([logits, ids.float()], 1), file


def _rank(x: torch.Tensor, notes: list[_Note], slack: int) -> _Result:
    def file(note: _Note, row: Any) -> None:
        table, count = row.reshape(3, -1).T.tolist(), note.query.ranked
        note.ranked = [(int(i), value, raw) for i, value, raw in table[:count] if value > -math.inf]
        note.cut_short |= len(table) < size and table[count - 1][1] == table[-1][1] > -math.inf

    size, edited = x.shape[1], x.log_softmax(1)
    edit(edited, [note.draw for note in notes])
    values, ids = best_first(edited, max(note.query.ranked for note in notes) + slack)
    return torch.cat([ids.float(), values, x.gather(1, ids)], 1), file


def _draw(x: torch.Tensor, notes: list[_Note], slack: int) -> _Result:
    def file(note: _Note, row: Any) -> None:
        token, logit, value, cut_short = row.tolist()
        note.cut_short |= bool(cut_short)
        if value > -math.inf:
            note.token, note.logit = int(token), logit

    draws, size, edited = [note.draw for note in notes], x.shape[1], x.clone()
    edit(edited, draws)
    first, cut_short = draws[0], x.new_zeros(len(x))
    if first.temperature == 0:
        tokens = edited.argmax(1)
    elif first.top_k or first.top_p < 1:
        width = min(max(draw.top_k or size for draw in draws) + slack, size)
        values, ids = best_first(edited, width)
        tokens = race(values, ids, draws, ordered=True)
        if width < size:
            cuts = values.gather(1, upload([[d.top_k - 1] for d in draws], np.int64, x.device))
            cut_short = ((cuts == values[:, -1:]) & (cuts > -math.inf))[:, 0].float()
    else:
        tokens = race(edited, torch.arange(size, device=x.device), draws, ordered=False)
    logits = x.gather(1, tokens[:, None])[:, 0]
    return torch.stack([tokens.float(), logits, edited.amax(1), cut_short], 1), file
