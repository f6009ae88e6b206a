"""An input file: its format, and its rows as a stream."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from umbel.errors import OptionError, UmbelError, warn
from umbel.extras import require
from umbel.jobs.reading import tables
from umbel.jobs.reading.encodings import as_text, checked_encoding, detect
from umbel.jobs.reading.json_rows import json_lines, json_values, parse
from umbel.jobs.reading.nested import provides
from umbel.jobs.reading.rows import FENCE, RowData, Unreadable, Wanted, checked, plain_lines
from umbel.jobs.reading.stray_quotes import StrayQuotes

_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_PEEK = 1 << 20  # characters; an array may be one endless line
_SPANS_LINES = re.compile(r'\s*(\[\s*([{"\]]|$)|\{[ \t]*\n\s*"|\{[^\n]*[,\[{][ \t]*\n[ \t]+["{])')


class InputFile:
    """Opening it reads the file through, so that whatever would end the job does so at once."""

    def __init__(
        self,
        path: Path,
        wanted: Wanted,
        format: str | None = None,
        encoding: str | None = None,
        *,
        quoting: bool = True,
        watch: Callable[[int, dict[str, Any]], None] = lambda *_: None,
    ) -> None:
        """`watch` is shown each row on that first reading."""
        self._name, self._wanted, self._quoting = str(path), wanted, quoting
        self.path = path.absolute()
        with self._explained():
            self._stamp = self._look()
            if not path.is_file():
                raise OptionError(
                    f"{path} is not a plain file, and a job reads its input more than once. Save "
                    "the rows in one file."
                )
            with path.open("rb") as raw:
                self._is_gzipped = raw.read(2) == b"\x1f\x8b"
            with self._bytes() as file:
                is_parquet = file.read(4) == b"PAR1"
                self._format = format or ("parquet" if is_parquet else self._named_format())
                file.seek(0)
                self._digest = hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
                file.seek(0)
                if self._format != "parquet":
                    self._encoding = checked_encoding(encoding or detect(file, self._name))
            if not quoting and self._format not in ("csv", "tsv"):
                raise OptionError(
                    f"{path} is read as {self._format}, and --no-quoting is for CSV and TSV. Drop "
                    "it, or give --format csv."
                )
            if self._format == "parquet":
                if self._is_gzipped:
                    raise OptionError(
                        f"{path} is Parquet, which cannot be read in gzip. Unpack it."
                    )
                require("parquet", f"Reading {path}")
                if encoding:
                    raise OptionError(f"{path} is Parquet, which has no use for --encoding.")
                self._encoding = ""
            else:
                self._settle_format(told=format is not None)
        self.count = self._survey(watch)

    @property
    def identity(self) -> dict[str, str]:
        """Equal for sources with equal rows."""
        format = self._format if self._quoting else f"{self._format} with --no-quoting"
        return {"input": self._digest, "format": format, "encoding": self._encoding}

    def rows(
        self, start: int = 0, stop: int | None = None, quotes: StrayQuotes | None = None
    ) -> Iterator[tuple[int, RowData]]:
        """Each with its number, from 0."""
        with self._explained():
            for row in islice(enumerate(self._read(quotes)), start, stop):
                self._check_unchanged()
                yield row
            self._check_unchanged()

    def _named_format(self) -> str:
        name = self.path.name.lower().removesuffix(".gz").removesuffix(".gzip")
        return _BY_SUFFIX.get(Path(name).suffix, "text")

    def _settle_format(self, *, told: bool) -> None:
        with self._open() as file:
            start = file.read(_PEEK).lstrip("\ufeff")
        lines = (match[0] for match in re.finditer(".*\n|.+", start))
        head = list(islice(plain_lines(lines), tables.HEAD_LINES))
        first = next((line for line in head if line.strip()), None)
        if not start.strip():
            self._format = "text"
        elif self._format in ("csv", "tsv"):
            self._format = "csv"
            self._header = tables.find_header(head, self._wanted, self._name, quoting=self._quoting)
        elif self._format == "json" and not told and not _spans_lines(head):
            self._format = "jsonl"
        elif self._format == "text" and not told and first:
            self._refuse_disguise(first, start)

    def _refuse_disguise(self, first: str, start: str) -> None:
        """Each line of JSON, or of a table, would make a prompt too."""
        other = None
        if tables.headers_in([first], self._wanted):
            other = "csv"
        elif re.match(r'\s*(\[\s*\{\s*"|\[\s*\n|\{\s*\n\s*")', start):
            other = "json"
        with suppress(OptionError):
            other = "jsonl" if isinstance(parse(first, ""), dict) else other
        if other:
            raise OptionError(
                f"{self._name} is named as text, but starts as {other.upper()} does. Give "
                f"--format {other}, or --format text for a prompt a line."
            )

    def _bytes(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self._is_gzipped else self.path.open("rb")

    def _open(self) -> TextIO:
        return as_text(self._bytes(), self._encoding)

    def _read(self, quotes: StrayQuotes | None) -> Iterator[RowData]:
        if self._format == "parquet":
            from umbel.jobs.reading.parquet_rows import parquet_rows

            yield from parquet_rows(self.path)
            return
        with self._open() as file:
            if self._format == "json":
                yield from json_values(file, self._wanted, self._name)
            elif self._format == "jsonl":
                yield from json_lines(plain_lines(file), self._wanted)
            elif self._format == "csv":
                watch = quotes.watch if quotes else None
                yield from tables.table_rows(plain_lines(file), self._header, watch)
            else:
                yield from _text_rows(plain_lines(file), self._wanted.lone_name)

    def _survey(self, watch: Callable[[int, dict[str, Any]], None]) -> int:
        count, usable, first = 0, False, None
        quotes = StrayQuotes()
        for number, fields in self.rows(quotes=quotes if self._quoting else None):
            count, first = number + 1, fields if first is None else first
            if isinstance(fields, dict):
                usable = usable or provides(fields, self._wanted)
                watch(number, fields)
        quotes.report(self._name)
        if first is None:
            warn(f"{self._name} has no rows.")
        elif isinstance(first, Unreadable) and not usable:
            raise OptionError(f"{self._name} has no row that can be used. {first.reason}")
        elif not usable:
            raise OptionError(
                f"No row of {self._name} has {self._wanted}: the first has {list(first)[:20]}. "
                "Name the prompt's field with --column or --template."
            )
        return count

    def _look(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._look() != self._stamp:
            raise UmbelError(f"{self._name} changed as it was read. Restore it, and run again.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise OptionError(
                f"{self._name} is compressed, and is cut off or damaged ({error}). Get it again."
            ) from None
        except OSError as error:
            raise OptionError(f"Cannot read {self._name}: {error.strerror}.") from None
        except UnicodeError as error:  # of the whole stream, such as a missing byte-order mark
            raise OptionError(f"Cannot decode {self._name}: {error}. Check --encoding.") from None


def _spans_lines(head: list[str]) -> bool:
    """Whether JSON that starts with these lines is other than a row a line."""
    lines = [line for line in head if line.strip() and not FENCE.fullmatch(line)]
    with suppress(OptionError):
        if len(lines) > 1:
            parse(lines[0], "")
            return False
    return bool(_SPANS_LINES.match("".join(lines)))


def _text_rows(lines: Iterable[str], name: str) -> Iterator[RowData]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield checked({name: line.removesuffix("\n")}, f"Line {number}")
