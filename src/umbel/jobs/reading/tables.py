"""CSV and TSV. The header is the first line that names the wanted fields; cells stay text."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from umbel.errors import OptionError, warn
from umbel.jobs.reading.rows import FENCE, Cells, RowData, Unreadable, Wanted, checked

HEAD_LINES = 50  # the header is among the first
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # for one column, whose commas nobody quotes; no decoder yields this
_LONGEST_CELL = 1 << 26  # and so the most that an unclosed quote makes us hold


class Header(NamedTuple):
    line: int  # from 0
    names: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter
    quoting: bool  # if not, a quote is a character like any other

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


class TableRecord(NamedTuple):
    start: int  # its first line, from 1
    lines: list[str]
    cells: list[str] | None  # None if a stray quote spoils it


def headers_in(head: list[str], wanted: Wanted, *, quoting: bool = True) -> list[Header]:
    """The lines that could be the header, each split as gives the most names."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    found: dict[int, Header] = {}
    for delimiter in _DELIMITERS:
        for number, line in enumerate(head):
            padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            cells = next(_records(head, Header(number, [], delimiter, padded, quoting))).cells
            names = [cell.strip() for cell in cells or ()]
            if wanted.met_by(names):
                between = delimiter if names[1:] else _NO_DELIMITER
                header = Header(number, names, between, padded, quoting)
                found[number] = max(found.get(number, header), header, key=lambda h: len(h.names))
    return [found[number] for number in sorted(found)]


def find_header(head: list[str], wanted: Wanted, name: str, *, quoting: bool) -> Header:
    """`head` is the file's first lines."""
    headers = headers_in(head, wanted, quoting=quoting)
    if not headers:
        first = next(line.strip() for line in head if line.strip())
        raise OptionError(
            f"{name} has no header with {wanted}: it starts {_shown(first)}. Name the prompt's "
            "column with --column or --template, or give --format text for a prompt a line."
        )
    header, *others = headers
    if header.width == 1 and (rival := next((h for h in others if h.width > 1), None)):
        raise OptionError(
            f"Line {header.line + 1} or line {rival.line + 1} of {name} could be its header. "
            "Remove the title, or quote the cell."
        )
    for repeated, count in Counter(filter(None, header.names)).items():
        if count > 1:
            raise OptionError(f"{name} has {count} columns named {repeated!r}. Rename them.")
    above = [line for line in head[: header.line] if not re.fullmatch(r"sep=.\n|[\s,;|]*", line)]
    if above:
        warn(
            f"The header of {name} is line {header.line + 1}. What stands above it, from "
            f"{_shown(above[0].strip())} on, is skipped."
        )
    return header


def table_rows(
    lines: Iterator[str], header: Header, watch: Callable[[Header, TableRecord], None] | None = None
) -> Iterator[RowData]:
    edge = max(index for index, name in enumerate(header.names) if name) + 1
    for record in islice(_records(lines, header), 1, None):
        if watch:
            watch(header, record)
        place, cells = f"Line {record.start}", record.cells
        if cells is None:
            yield Unreadable(
                f"{place} has a quoted cell that does not end with its quote. Close it, and "
                'write a quote within it as "". If quotes are just text, give --no-quoting.'
            )
            continue
        stripped = [cell.strip() for cell in cells]
        is_header_again = stripped == header.names and header.width > 1  # in joined files
        if is_header_again or not any(stripped) or FENCE.fullmatch(",".join(cells)):
            continue
        if any(stripped[edge:]):
            also = "" if header.quoting else ", and drop --no-quoting"
            yield Unreadable(
                f"{place} has more cells than the header. Put a cell that holds "
                f"{header.delimiter!r} in quotes{also}."
            )
        else:
            yield checked(_named(cells, header.names), place)


def _named(cells: list[str], names: list[str]) -> Cells:
    named = Cells()
    for index, name in enumerate(names):
        cell = cells[index] if index < len(cells) else ""
        if name:
            named[name] = cell
        elif cell.strip():  # such as the index that pandas writes
            named.setdefault(f"column {index + 1}", cell)
    return named


def _records(lines: Iterable[str], header: Header) -> Iterator[TableRecord]:
    """From the header on. A stray quote that nothing closes spoils one line alone."""
    source, again, taken = islice(lines, header.line, None), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    start = header.line + 1
    while True:
        try:
            for cells in csv.reader(
                feed(),
                delimiter=header.delimiter,
                skipinitialspace=header.padded,
                quoting=csv.QUOTE_MINIMAL if header.quoting else csv.QUOTE_NONE,
                strict=True,
            ):
                yield TableRecord(start, taken.copy(), cells)
                start += len(taken)
                taken.clear()
            return
        except csv.Error:
            # Many programs write TSV with no quoting, so there a quote may be just a quote.
            as_typed = taken[0].removesuffix("\n").split("\t")
            yield TableRecord(start, taken[:1], as_typed if header.delimiter == "\t" else None)
            again.extendleft(reversed(taken[1:]))
            start += 1
            taken.clear()


def _shown(line: str) -> str:
    return repr(line[:100]) + "..." * (len(line) > 100)
