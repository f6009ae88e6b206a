"""Groups a batch's rows into tiles: some queries, and all the pages that any of them sees.

Attention gathers a tile's pages once, for all its rows. So branches of one prompt read that prompt
once, at the price of also meeting each other's own pages, which a mask then hides.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PAGE_SIZE = 16  # CUDA's fused attention takes a mask as it is if its rows are multiples of 16
TILE_ROWS = 256
# One call of attention gathers and scores no more than this, unless a single tile has more.
MAX_KEYS, MAX_PAIRS = 1 << 17, 1 << 23
_GATHER_COST = 16  # fetching a page costs as much as scoring it for this many rows
_OPEN = 1 << 30


class Piece(NamedTuple):
    """Consecutive rows of one sequence."""

    pages: tuple[int, ...]
    first_row: int
    reach: Sequence[int]  # for each row, the last position that it sees


class Tile:
    """Pieces join in the order of their page tables, so a page's readers are consecutive."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.reach: list[int] = []
        self.pages: list[int] = []
        # For each page: its index in its sequence, and the range of `rows` that holds it.
        self.depths: list[int] = []
        self.first_readers: list[int] = []
        self.reader_ends: list[int] = []
        self._last: tuple[int, ...] = ()  # the newest piece's pages
        self._path: list[int] = []  # and where they are in `pages`

    def shared_with(self, piece: Piece) -> int:
        ours, theirs = self._last, piece.pages
        lengths = range(1, min(len(ours), len(theirs)) + 1)
        return bisect_left(lengths, True, key=lambda n: ours[:n] != theirs[:n])

    def gains_from(self, piece: Piece, shared: int) -> bool:
        rows = len(self.rows) + len(piece.reach)
        apart = _cost(len(self.rows), len(self.pages)) + _cost(len(piece.reach), len(piece.pages))
        together = _cost(rows, len(self.pages) + len(piece.pages) - shared)
        return rows <= TILE_ROWS and together <= apart

    def add(self, piece: Piece, shared: int) -> None:
        for index in self._path[shared:]:
            self.reader_ends[index] = len(self.rows)
        own = len(piece.pages) - shared
        self._path[shared:] = range(len(self.pages), len(self.pages) + own)
        self._last = piece.pages
        self.pages += piece.pages[shared:]
        self.depths += range(shared, shared + own)
        self.first_readers += [len(self.rows)] * own
        self.reader_ends += [_OPEN] * own
        self.rows += range(piece.first_row, piece.first_row + len(piece.reach))
        self.reach += piece.reach


def pieces_of(pages: tuple[int, ...], first_row: int, reach: Sequence[int]) -> Iterable[Piece]:
    for start in range(0, len(reach), TILE_ROWS):
        part = reach[start : start + TILE_ROWS]
        yield Piece(pages[: part[-1] // PAGE_SIZE + 1], first_row + start, part)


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
