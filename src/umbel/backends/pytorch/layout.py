"""A batch as arrays of integers. A forward pass gets one, which goes to the device in one copy."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.backends.pytorch.adapters import among
from umbel.protocols import AdapterRows, Batch, Indices, PageTables, Sequences, StateSlots

PAGE_SIZE = 16  # CUDA's fused attention takes a mask as it is if its rows are multiples of 16
TILE_ROWS = 256
# One call of attention gathers and scores no more than this, unless a single tile has more.
MAX_KEYS, MAX_PAIRS = 1 << 17, 1 << 23
_GATHER_COST = 16  # fetching a page costs as much as scoring it for this many rows
_OPEN = 1 << 30
_PAGE_ID = np.dtype(">u4")  # the high byte first, so that bytes sort as the numbers do
Numbers: TypeAlias = NDArray[np.int64]
GroupSize: TypeAlias = tuple[int, int, int]  # tiles, and the rows and pages of each
# The adapters' runs among all the rows, and among those that need logits.
RowsAndSelected: TypeAlias = tuple[Sequence[AdapterRows], Sequence[AdapterRows]]

ZEROS, SPARE_PAGES = 0, 1  # a page for padding to read stands before the engine's


class Piece(NamedTuple):
    """Consecutive rows of one sequence."""

    pages: bytes  # of `_PAGE_ID`s: such tables are cut, compared and sorted with no Python loop
    first_row: int
    reach: Sequence[int]  # for each row, the last position that it sees


class Tile:
    """Some rows, and all the pages that any of them sees, which attention gathers once.

    So branches read their prompt once, but also meet each other's own pages, which a mask hides.
    Pieces join in the order of their page tables, so a page's readers are consecutive.
    """

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.reach: list[int] = []
        self.pages: list[int] = []
        # For each page: its index in its sequence, and the range of `rows` that holds it.
        self.depths: list[int] = []
        self.first_readers: list[int] = []
        self.reader_ends: list[int] = []
        self._last = b""  # the newest piece's pages
        self._path: list[int] = []  # and where they are in `pages`

    def shared_with(self, piece: Piece) -> int:
        ours, theirs = self._last, piece.pages
        lengths = range(1, min(len(ours), len(theirs)) // 4 + 1)
        return bisect_left(lengths, True, key=lambda n: ours[: 4 * n] != theirs[: 4 * n])

    def gains_from(self, piece: Piece, shared: int) -> bool:
        rows, pages = len(self.rows) + len(piece.reach), len(piece.pages) // 4
        apart = _cost(len(self.rows), len(self.pages)) + _cost(len(piece.reach), pages)
        together = _cost(rows, len(self.pages) + pages - shared)
        return rows <= TILE_ROWS and together <= apart

    def add(self, piece: Piece, shared: int) -> None:
        for index in self._path[shared:]:
            self.reader_ends[index] = len(self.rows)
        own = len(piece.pages) // 4 - shared
        self._path[shared:] = range(len(self.pages), len(self.pages) + own)
        self._last = piece.pages
        self.pages += np.frombuffer(piece.pages, _PAGE_ID)[shared:].tolist()
        self.depths += range(shared, shared + own)
        self.first_readers += [len(self.rows)] * own
        self.reader_ends += [_OPEN] * own
        self.rows += range(piece.first_row, piece.first_row + len(piece.reach))
        self.reach += piece.reach


def pieces_of(pages: bytes, first_row: int, reach: Sequence[int]) -> Iterable[Piece]:
    for start in range(0, len(reach), TILE_ROWS):
        part = reach[start : start + TILE_ROWS]
        yield Piece(pages[: 4 * (part[-1] // PAGE_SIZE + 1)], first_row + start, part)


def tiles_of(pieces: Iterable[Piece]) -> list[Tile]:
    tiles: list[Tile] = []
    for piece in sorted(pieces):
        shared = tiles[-1].shared_with(piece) if tiles else 0
        if not shared or not tiles[-1].gains_from(piece, shared):
            tiles.append(Tile())
            shared = 0
        tiles[-1].add(piece, shared)
    return tiles


def groups_of(tiles: Iterable[Tile]) -> list[list[Tile]]:
    """A group is one call of attention. Its tiles are padded to one size, so they are alike."""
    alike: defaultdict[tuple[int, int], list[Tile]] = defaultdict(list)
    for tile in tiles:
        alike[round_up(len(tile.rows), 4), round_up(len(tile.pages), 2, least=8)].append(tile)
    groups = []
    for (rows, pages), members in alike.items():
        count = max(tiles_that_fit(rows, pages), 1)
        groups += [members[start : start + count] for start in range(0, len(members), count)]
    return groups


def tiles_that_fit(rows: int, pages: int) -> int:
    return min(MAX_KEYS, MAX_PAIRS // rows) // (pages * PAGE_SIZE)


def round_up(size: int, factor: int, least: int = 1) -> int:
    """To `least` times a power of `factor`."""
    while least < size:
        least *= factor
    return least


def _cost(rows: int, pages: int) -> int:
    return (rows + _GATHER_COST) * pages


class Shape(NamedTuple):
    rows: int
    selected: int
    own: tuple[GroupSize, ...]  # for attention to a row's own sequence
    source: tuple[GroupSize, ...]  # and to the encoder's input


class Layout(NamedTuple):
    shape: Shape
    numbers: Numbers  # the fields of `Inputs`, end to end
    adapters: RowsAndSelected = (), ()


class Step(NamedTuple):
    moves: Numbers  # [2, count]: pages to copy from and to, all at once
    encoder: Layout | None
    decoder: Layout
    states: tuple[Indices, StateSlots] | None = None  # with where each sequence's rows start


class TileGroup(NamedTuple):
    """The fields of `Tile`: two of [tiles, rows], then four of [tiles, pages]."""

    rows: torch.Tensor
    reach: torch.Tensor
    pages: torch.Tensor
    depths: torch.Tensor
    first_readers: torch.Tensor
    reader_ends: torch.Tensor


class TileGroups(NamedTuple):
    members: list[TileGroup]
    places: torch.Tensor  # [rows]: where each row is among the rows of all the groups


class Inputs(NamedTuple):
    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor
    slots: torch.Tensor  # in the pool
    selected: torch.Tensor
    own: TileGroups
    source: TileGroups


def plan(batch: Batch) -> Step:
    sequences, inputs, wanted = batch.sequences, batch.encode, batch.logit_rows
    return Step(
        _moves(batch.copies, [inputs, sequences] if inputs else [sequences]),
        inputs and _layout(inputs, None, wanted[:0], causal=False),
        _layout(sequences, batch.sources, wanted, causal=True),
        batch.states and (sequences.starts, batch.states),
    )


def unpack(numbers: torch.Tensor, shape: Shape) -> Inputs:
    taken = 0

    def take(count: int) -> torch.Tensor:
        nonlocal taken
        taken += count
        return numbers[taken - count : taken]

    def groups(sizes: Sequence[GroupSize]) -> TileGroups:
        members = [
            TileGroup(*[take(tiles * n).view(tiles, n) for n in (rows, rows, *[pages] * 4)])
            for tiles, rows, pages in sizes
        ]
        return TileGroups(members, take(shape.rows if sizes else 0))

    tokens, positions, slots = take(shape.rows), take(shape.rows), take(shape.rows)
    selected = take(shape.selected)
    return Inputs(tokens, positions, slots, selected, groups(shape.own), groups(shape.source))


def _moves(copies: Indices, written: Sequence[Sequences]) -> Numbers:
    origins: dict[int, int] = {}
    for origin, target in copies.tolist():
        origins[target] = origins.get(origin, origin)
    # A mask cannot hide a NaN, so a page is wiped as it is begun.
    pages, offsets = np.divmod(
        np.concatenate([each.slots(PAGE_SIZE) for each in written]), PAGE_SIZE
    )
    origins |= dict.fromkeys(pages[offsets == 0].tolist(), ZEROS - SPARE_PAGES)
    return np.array([list(origins.values()), list(origins)], np.int64) + SPARE_PAGES


def _tiles(sequences: Sequences, tables: PageTables, *, causal: bool) -> list[Tile]:
    """For attention from the rows of `sequences` to the pages of `tables`."""
    last_seen = sequences.positions if causal else tables.lengths[sequences.owners] - 1
    reach, pages = last_seen.tolist(), tables.pages.astype(_PAGE_ID)
    pieces: list[Piece] = []
    for (row, row_end), (page, page_end) in zip(
        pairwise(sequences.starts.tolist()), pairwise(tables.starts.tolist()), strict=True
    ):
        pieces += pieces_of(pages[page:page_end].tobytes(), row, reach[row:row_end])
    return tiles_of(pieces)


def _layout(
    sequences: Sequences, sources: PageTables | None, selected: Indices, *, causal: bool
) -> Layout:
    own = groups_of(_tiles(sequences, sequences.tables, causal=causal))
    source = groups_of(_tiles(sequences, sources, causal=False) if sources else [])
    rows, slots = len(sequences.tokens), sequences.slots(PAGE_SIZE) + SPARE_PAGES * PAGE_SIZE
    parts = [sequences.tokens, sequences.positions, slots, selected]
    shape = Shape(rows, len(selected), tuple(map(_size, own)), tuple(map(_size, source)))
    numbers = np.concatenate([*parts, *_numbers(own, rows), *_numbers(source, rows)], axis=None)
    return Layout(shape, numbers, (sequences.adapters, among(selected, sequences.adapters)))


def _size(tiles: Sequence[Tile]) -> GroupSize:
    return len(tiles), max(len(t.rows) for t in tiles), max(len(t.pages) for t in tiles)


def _numbers(groups: list[list[Tile]], total: int) -> Iterator[Numbers]:
    """The fields of `TileGroups`. Padding repeats a real row, so each query sees a key."""
    places, start = np.zeros(total if groups else 0, np.int64), 0
    for tiles in groups:
        count, rows, pages = _size(tiles)
        by_row = np.empty((2, count, rows), np.int64)
        by_page = np.zeros((4, count, pages), np.int64)
        for index, tile in enumerate(tiles):
            used = len(tile.pages)
            by_row[:, index] = [[tile.rows[-1]], [tile.reach[-1]]]
            by_row[:, index, : len(tile.rows)] = tile.rows, tile.reach
            by_page[:, index, :used] = tile.pages, tile.depths, tile.first_readers, tile.reader_ends
            by_page[0, index, :used] += SPARE_PAGES
            places[tile.rows] = np.arange(len(tile.rows)) + start + index * rows
        start += count * rows
        yield by_row
        yield by_page
    yield places
