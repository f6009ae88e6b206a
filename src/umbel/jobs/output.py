"""A job's output, which is also its record of progress.

Lines are only appended, in order, so a kill leaves a prefix of the finished file. A table (Parquet,
CSV or TSV) is made from such lines, which are kept until it has every row.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from umbel.errors import OptionError, UmbelError, warn
from umbel.extras import require
from umbel.jobs import csv_output
from umbel.jobs.durable import open_locked, replacing
from umbel.jobs.lines import Tally, whole_lines
from umbel.jobs.manifest import Manifest, Receipt, read_manifest

_SYNC_SECONDS = 2.0  # the most work that a power cut costs; a kill costs no written line
_TABLES = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "tsv"}
_OTHER_FORMATS = (".xlsx", ".gz", ".zst")


def table_format(path: Path) -> str | None:
    """None for JSON Lines. Refuses a name that a job cannot write."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise OptionError(
            f"The output is JSON Lines, CSV, TSV or Parquet, so {path} would mislead."
        )
    if (table := _TABLES.get(path.suffix.lower())) == "parquet":
        require("parquet", f"Writing {path}")
    return table


class Output:
    """Locked while it is open. No file changes before `begin`."""

    def __init__(self, path: Path, source: Path, *, overwrite: bool = False) -> None:
        self._name, self._overwrite, self._table = str(path), overwrite, table_format(path)
        self._locks = ExitStack()
        self._is_converted = False  # the table is there, with every row
        with self._explained():
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise OptionError(f"{path} is not a plain file, which a job needs to resume.")
            self._path = Path(os.path.realpath(path))
            self._lines = Path(f"{self._path}.partial") if self._table else self._path
            self._manifest = Path(f"{self._path}.job")
            for own in self._path, self._lines, self._manifest:
                if own.exists() and source.exists() and own.samefile(source):
                    raise OptionError(f"The job would write over its input, {source}.")
            self._litter = None if self._lines.exists() else self._lines  # to remove at the end
            self._file = self._locked(self._lines)
        self._synced = time.monotonic()
        self.tally = Tally()

    def earlier_job(
        self, seed: int | None, settings: dict[str, Any], rows: int
    ) -> tuple[Manifest, Tally] | None:
        """The one to resume, and how far it got. Refuses if starting anew would destroy a file."""
        try:
            with self._explained():
                earlier = self._earlier_job(seed, settings, rows)
        except OptionError:
            if self._overwrite:
                return None
            raise
        # A command with --overwrite resumes too, so that it may be repeated after a kill.
        return None if earlier and self._overwrite and earlier[1].rows >= rows else earlier

    def begin(self, manifest: Manifest, kept: Tally | None) -> None:
        """Carry on after the `kept` lines, or start anew."""
        self._job, self.tally = manifest, kept or Tally()
        self._is_converted &= kept is not None
        with self._explained():
            if is_misnamed := kept is not None and self._is_misnamed():
                warn(f"{self._name} holds JSON Lines, so its job keeps to that form.")
                self._table, self._lines, self._file = None, self._path, self._locked(self._path)
            # In this order, so that no kill leaves old lines under a new manifest. A trial's table
            # goes too, since after a kill it would pass for the whole.
            if self._table and not self._is_converted:
                self._path.unlink(missing_ok=True)
            if not self._is_converted and self._lines.stat().st_size != self.tally.size:
                self._file.truncate(self.tally.size)
                os.fsync(self._file.fileno())
            if kept is None:
                manifest.write(self._manifest)
        if not is_misnamed:
            self._litter = self._lines if self._is_converted else None

    def append(self, line: bytes) -> None:
        if not self.tally.is_next(line):
            raise UmbelError(f"Row {self.tally.rows} went missing. Run the command again.")
        with self._explained():
            unwritten = memoryview(line)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self.tally = self.tally.plus(line)

    def finish(self, *, is_complete: bool) -> None:
        with self._explained():
            os.fsync(self._file.fileno())
            if self._table and not self._is_converted:
                with replacing(self._path) as file:
                    self._convert(file)
                self._litter = self._lines if is_complete else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._litter:
            with suppress(OSError):
                self._litter.unlink()
        self._locks.close()

    def _locked(self, path: Path) -> BinaryIO:
        if (file := open_locked(path)) is None:
            raise UmbelError(f"Another job is writing {self._name}. Wait for it, or stop it.")
        return self._locks.enter_context(file)

    def _earlier_job(
        self, seed: int | None, settings: dict[str, Any], rows: int
    ) -> tuple[Manifest, Tally] | None:
        manifest = read_manifest(self._manifest)
        difference = manifest and manifest.difference(seed, settings)
        written = [path for path in (self._path, self._lines) if self._has_content(path)]
        if not written:  # nothing can be lost; and whoever deletes an output wants a new one
            is_deleted = self._litter is not None
            return (manifest, Tally()) if manifest and not (difference or is_deleted) else None
        way_out = "Choose another output, or replace it with --overwrite."
        if difference:
            raise OptionError(
                f"{self._name} was begun with {difference}. Repeat that command to resume it. "
                f"{way_out.replace('Choose', 'Otherwise choose')}"
            )
        if manifest is None:
            raise OptionError(f"{written[0]} exists, and is not this job's. {way_out}")
        lines = self._path if self._is_misnamed() else self._lines
        if lines != self._path and self._path in written:
            if (tally := self._tally_of_table(manifest)) is None:
                if lines in written:
                    way_out = f"Move it away, and the job carries on from {lines.name}."
                raise OptionError(f"{self._path} was edited, or is not this job's. {way_out}")
            self._is_converted = tally.rows >= rows
            if self._is_converted:
                return manifest, tally
        with lines.open("rb") as file:
            return manifest, whole_lines(file, lines)

    def _is_misnamed(self) -> bool:
        """Whether a job's JSON Lines have a CSV file's name. Its own tables start with a mark."""
        if self._table not in ("csv", "tsv") or not self._has_content(self._path):
            return False
        with self._path.open("rb") as file:
            return Tally().is_next(file.read(64))

    def _convert(self, file: BinaryIO) -> None:
        if self._table == "parquet":
            from umbel.jobs import parquet_output

            parquet_output.convert(self._lines, file, self._job, self.tally)
            return
        delimiter = "," if self._table == "csv" else "\t"
        csv_output.convert(self._lines, file, self._job.settings["options"], delimiter)
        file.flush()
        # Before the table gets its name, so that no kill leaves one that the job would not know.
        receipt = Receipt(_sha256(Path(file.name)), self.tally)
        self._job._replace(receipt=receipt).write(self._manifest)

    def _tally_of_table(self, manifest: Manifest) -> Tally | None:
        """None unless it is as that job wrote it."""
        if self._table == "parquet":
            from umbel.jobs import parquet_output

            return parquet_output.tally_of(self._path, manifest)
        receipt = manifest.receipt
        return receipt.tally if receipt and receipt.sha256 == _sha256(self._path) else None

    @staticmethod
    def _has_content(path: Path) -> bool:
        return path.exists() and path.stat().st_size > 0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UmbelError(
                f"Cannot write {self._name}: {error.strerror or error}. Once that is mended, the "
                "same command carries on."
            ) from None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
