"""Two quotes that were meant as text make one cell of all that lies between them."""

from umbel.errors import warn
from umbel.jobs.reading.tables import Header, TableRecord

_NAMED = 3  # places, in the warning
_CHANCE = 0.1  # of honest cells that span lines, well under this share look like rows


class StrayQuotes:
    """Watches a table's records, and then warns once of those that look like several."""

    def __init__(self) -> None:
        self._places: list[str] = []
        self._count = self._spanning = 0
        self._one_column = self._has_doubled = self._has_bare = False

    def watch(self, header: Header, record: TableRecord) -> None:
        text = "".join(record.lines)
        if '"' not in text:
            return
        self._one_column = len(header.names) == 1
        self._spanning += len(record.lines) > 1
        doubled = [cell.replace('"', '""') in text for cell in record.cells or () if '"' in cell]
        self._has_doubled |= any(doubled)
        self._has_bare |= record.cells is None or not all(doubled)
        if record.cells and _joins(header, record.lines, len(record.cells)):
            self._count += 1
            if self._count <= _NAMED:
                first, last = record.start, record.start + len(record.lines) - 1
                self._places.append(f"lines {first} to {last}" if last > first else f"line {first}")

    def report(self, name: str) -> None:
        # With one column any line could be a row, so only doubled quotes show a writer that quotes.
        is_chance = self._count < _CHANCE * self._spanning
        is_quoted = self._has_doubled if self._one_column else is_chance
        if not self._count or (is_quoted and not self._has_bare):
            return
        more = f" and {self._count - _NAMED:,} more places" if self._count > _NAMED else ""
        warn(
            f"In {name}, quotes make one cell of what may be several rows or cells: "
            f"{', '.join(self._places)}{more}. If the quotes are just text, give --no-quoting."
        )


def _joins(header: Header, lines: list[str], cells: int) -> bool:
    """Whether most of a record's lines would be rows too, were quotes text."""
    widths = [_width(header, line) for line in lines if line.strip()]
    least = cells if len(lines) > 1 else cells + 1
    return 2 * sum(least <= width <= len(header.names) for width in widths) > len(widths)


def _width(header: Header, line: str) -> int:
    """Tabs that indent, and a comma that a space follows, are more likely text."""
    mark, line = header.delimiter, line.lstrip("\t")
    return 1 + line.count(mark) - (0 if header.padded or mark == "\t" else line.count(f"{mark} "))
