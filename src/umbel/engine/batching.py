"""A plan as the flat arrays that a runner takes."""

from collections.abc import Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import cast

import numpy as np

from umbel.engine.branch import PagedBranch, PagedSource
from umbel.engine.recurrent import RecurrentBranch
from umbel.engine.scheduler import Plan
from umbel.protocols import (
    AdapterRows,
    Batch,
    History,
    LogitsResult,
    PageTables,
    SamplingBatch,
    Sequences,
    StateSlots,
)


def sampling_of(plan: Plan) -> tuple[list[int], SamplingBatch, list[list[LogitsResult]]]:
    """The rows that need logits, what is asked of them, and where each result goes."""
    logit_rows: dict[int, int] = {}  # from a row of the batch to its row of logits
    reached, rows, destinations, first_row = [], [], [], 0
    for branch in plan.work:
        shift, stop = first_row - branch.computed, branch.stop
        for asked in branch.requests[len(branch.results) :]:
            if asked.position >= stop:
                break
            reached.append(asked)
            rows.append(logit_rows.setdefault(asked.position + shift, len(logit_rows)))
            destinations.append(branch.results)
        first_row = shift + stop
    _, *columns = zip(*reached, strict=True) if reached else [()] * len(SamplingBatch._fields)
    return list(logit_rows), SamplingBatch(rows, *columns), destinations


def batch_of(plan: Plan, logit_rows: list[int], sampling: SamplingBatch) -> Batch:
    branches, stops = list(plan.work), [branch.stop for branch in plan.work]
    new_tokens = [b.tokens(b.computed, stop) for b, stop in zip(branches, stops, strict=True)]
    sources, inputs = [b.source for b in branches if b.source], list(plan.encode)

    def histories() -> list[History]:
        return [
            History(tuple(branch.tokens(0, stop)), branch.source.tokens if branch.source else ())
            for branch, stop in zip(branches, stops, strict=True)
        ]

    return Batch(
        _sequences(branches, new_tokens, PageTables.of(stops, [b.pages for b in branches])),
        np.array(logit_rows, np.int32),
        np.array(plan.copies, np.int32).reshape(-1, 2),
        histories,
        _tables(sources) if sources else None,
        _sequences(inputs, [each.tokens for each in inputs], _tables(inputs)) if inputs else None,
        _states(branches) if isinstance(branches[0], RecurrentBranch) else None,
        sampling=sampling,
    )


def _sequences(
    owners: Sequence[PagedBranch | PagedSource], tokens: Sequence[Sequence[int]], tables: PageTables
) -> Sequences:
    sequences, runs, first = Sequences.of(tokens, tables), [], 0
    for adapter, group in groupby(owners, attrgetter("adapter")):
        end = first + len(list(group))
        if adapter:
            runs.append(AdapterRows(adapter, *sequences.starts[[first, end]].tolist()))
        first = end
    return sequences._replace(adapters=runs) if runs else sequences


def _tables(sources: list[PagedSource]) -> PageTables:
    return PageTables.of([len(each.tokens) for each in sources], [each.pages for each in sources])


def _states(branches: list[PagedBranch]) -> StateSlots:
    reads, writes = zip(*(cast(RecurrentBranch, b).plan_states() for b in branches), strict=True)
    return StateSlots(np.array(reads, np.int32), np.fromiter(chain(*writes), np.int32))
