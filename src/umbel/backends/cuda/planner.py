"""A batch as one array of int32, which goes to the device in one copy.

Attention cuts a sequence into segments. A *part* is a row with one segment, or with all those up to
one. A *job* is some parts that end on the same page, so its rows read their keys together. A page
depends on every token before it, so whoever holds it has the same keys up to there.

The array starts with fields whose places depend only on the number of rows, which a graph can
therefore point at. They hold the offsets of all the rest.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from umbel.protocols import Indices, PageTables, Sequences

SEGMENT = 256  # tokens
_FEW_ROWS = 64  # more of one sequence keep the card busy without splitting their keys
_ALIGNMENT = 4  # numbers: Triton compiles a kernel anew for a pointer that is not on 16 bytes
Array = TypeVar("Array", bound=Any)


class Reading(NamedTuple, Generic[Array]):
    """How the rows read their own sequences, or their encoder's inputs.

    A job is four numbers: its members' offset, their count, its first segment and the one past its
    last. A member is two: a row and a part.
    """

    header: Array  # the count of jobs, and their offset
    reaches: Array  # [rows]: the last position that each sees
    tables: Array  # [rows]: the offset of its pages
    part_starts: Array  # [rows + 1]


class PassFields(NamedTuple, Generic[Array]):
    numbers: Array  # the whole array
    tokens: Array  # [rows]
    positions: Array
    slots: Array  # in the pool; -1 for padding
    own: Reading[Array]
    source: Reading[Array]


class PlannedPass(NamedTuple):
    numbers: Indices
    extras: list[slice]  # where each is in `numbers`


def bucket(rows: int) -> int:
    """Powers of two up to the smallest tile. Past 64 rows, under a fifth are padding."""
    power = 1 << (rows - 1).bit_length()
    step = power if rows <= 16 else max(power // 8, 16)
    return -(-rows // step) * step


def fields_of(numbers: Array, rows: int) -> PassFields[Array]:
    """Views of an array or a tensor."""
    starts = iter(range(0, _fixed_size(rows), _aligned(rows + 1)))

    def take(*counts: int) -> Iterator[Array]:
        return (numbers[(start := next(starts)) : start + count] for count in counts)

    tokens, positions, slots = take(rows, rows, rows)
    own, source = (Reading(*take(2, rows, rows, rows + 1)) for _ in range(2))
    return PassFields(numbers, tokens, positions, slots, own, source)


class Planner(NamedTuple):
    page_size: int
    job_rows: int  # the most that a job can have
    spare_parts: int  # what there is memory for

    def most_parts(self, rows: int) -> int:
        return max(rows, self.spare_parts)

    def plan(
        self,
        sequences: Sequences,
        rows: int,
        sources: PageTables | None = None,
        *extras: Indices,
        causal: bool = True,
    ) -> PlannedPass:
        """For a pass that is padded to `rows`. `extras` only go along, to share the copy."""
        writer = _Writer(rows)
        fields, own, count = fields_of(writer.fixed, rows), sequences.tables, len(sequences.tokens)
        owners, positions = sequences.owners, sequences.positions
        fields.tokens[:count], fields.positions[:count] = sequences.tokens, positions
        fields.slots[:count] = sequences.slots(self.page_size)
        fields.slots[count:] = -1
        is_few = np.diff(sequences.starts) <= _FEW_ROWS
        allowed = np.where(is_few, self.most_parts(rows) // count, 1)[owners]
        self._read(writer, fields.own, own, owners, allowed, positions if causal else None)
        if sources:
            self._read(writer, fields.source, sources, owners, allowed, None)
        places = [slice(start := writer.append(each), start + each.size) for each in extras]
        return PlannedPass(writer.finish(), places)

    def _read(
        self,
        writer: "_Writer",
        reading: Reading[Indices],
        tables: PageTables,
        owners: Indices,
        allowed: Indices,  # [rows]: how many parts each may have
        reaches: Indices | None,  # None if a row sees the whole sequence
    ) -> None:
        rows, lasts, firsts = len(owners), tables.lengths[owners] - 1, tables.starts[owners]
        reaches = lasts if reaches is None else reaches
        segments = reaches // SEGMENT + 1
        counts = np.minimum(segments, allowed)
        stops = counts.cumsum()
        reading.reaches[:rows], reading.tables[:rows] = (
            reaches,
            firsts + writer.append(tables.pages),
        )
        reading.part_starts[1 : rows + 1], reading.part_starts[rows + 1 :] = stops, stops[-1]

        # A row's first part has all the segments that cannot have a part each.
        part, row = np.arange(stops[-1]), np.arange(rows).repeat(counts)
        end = part + (segments - stops + 1)[row]
        span = np.ones_like(end)
        span[stops - counts] = segments - counts + 1
        last = np.minimum(end * SEGMENT - 1, lasts[row])
        page = tables.pages[firsts[row] + last // self.page_size]

        # The longest go first, so that the programs finish together.
        kind = page - (span << 31)
        order = kind.argsort(kind="stable")
        kind, is_new = kind[order], np.ones(len(part), bool)
        is_new[1:] = kind[1:] != kind[:-1]
        heads = np.flatnonzero((part - np.maximum.accumulate(part * is_new)) % self.job_rows == 0)
        members, leaders = writer.append(np.stack([row[order], order], 1)), order[heads]
        sizes, ends = np.diff(heads, append=len(part)), end[leaders]
        jobs = np.stack([members + 2 * heads, sizes, ends - span[leaders], ends], 1)
        reading.header[:] = len(jobs), writer.append(jobs)


class _Writer:
    def __init__(self, rows: int) -> None:
        self.fixed = np.zeros(_fixed_size(rows), np.int32)
        self._pieces, self._size = [self.fixed], len(self.fixed)

    def append(self, values: Indices) -> int:
        """Returns their offset."""
        start, self._size = self._size, self._size + _aligned(values.size)
        self._pieces += [values.ravel(), np.zeros(self._size - start - values.size, np.int32)]
        return start

    def finish(self) -> Indices:
        return np.concatenate(self._pieces, dtype=np.int32)


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _fixed_size(rows: int) -> int:
    return (3 + 2 * len(Reading._fields)) * _aligned(rows + 1)
