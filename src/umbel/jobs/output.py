"""A job's output, which is also its record of progress.

Lines are only appended, in order, so a kill leaves a prefix of the finished file. A Parquet file
is made at the end, from such lines.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from umbel.errors import OptionError, UmbelError
from umbel.extras import require
from umbel.jobs.durable import open_locked, replacing
from umbel.jobs.lines import Tally, whole_lines
from umbel.jobs.manifest import Manifest, read_manifest

_SYNC_SECONDS = 2.0  # the most work that a power cut costs; a kill costs no written line
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".gz", ".zst")


class Output:
    """Locked while it is open. No file changes before `begin`."""

    def __init__(self, path: Path, source: Path, *, overwrite: bool = False) -> None:
        self._name, self._overwrite = str(path), overwrite
        self._is_parquet = path.suffix.lower() in _PARQUET
        if path.suffix.lower() in _OTHER_FORMATS:
            raise OptionError(f"The output is JSON Lines or Parquet, so {path} would mislead.")
        if self._is_parquet:
            require("parquet", f"Writing {path}")
        with self._explained():
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise OptionError(f"{path} is not a plain file, which a job needs to resume.")
            self._path = Path(os.path.realpath(path))
            self._lines = Path(f"{self._path}.partial") if self._is_parquet else self._path
            self._manifest = Path(f"{self._path}.job")
            for own in self._path, self._lines, self._manifest:
                if own.exists() and source.exists() and own.samefile(source):
                    raise OptionError(f"The job would write over its input, {source}.")
            self._is_litter = not self._lines.exists()
            if (file := open_locked(self._lines)) is None:
                raise UmbelError(f"Another job is writing {path}. Wait for it, or stop it.")
        self._file = file
        self._synced = time.monotonic()
        self.tally = Tally()

    def earlier_job(
        self, seed: int | None, settings: dict[str, Any], rows: int
    ) -> tuple[Manifest, Tally] | None:
        """The one to resume, and how far it got. Refuses if starting anew would destroy a file."""
        try:
            with self._explained():
                earlier = self._earlier_job(seed, settings)
        except OptionError:
            if self._overwrite:
                return None
            raise
        # A command with --overwrite resumes too, so that it may be repeated after a kill.
        return None if earlier and self._overwrite and earlier[1].rows >= rows else earlier

    def begin(self, manifest: Manifest, kept: Tally | None) -> None:
        """Carry on after the `kept` lines, or start anew."""
        self._job, self.tally = manifest, kept or Tally()
        with self._explained():
            # In this order, so that no kill leaves old lines under a new manifest.
            if kept is None and self._is_parquet:
                self._path.unlink(missing_ok=True)
            self._is_converted = self._is_parquet and self._has_content(self._path)
            if not self._is_converted and self._lines.stat().st_size != self.tally.size:
                self._file.truncate(self.tally.size)
                os.fsync(self._file.fileno())
            if kept is None:
                manifest.write(self._manifest)
        self._is_litter = self._is_converted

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

    def finish(self) -> None:
        with self._explained():
            os.fsync(self._file.fileno())
            if self._is_parquet and not self._is_converted:
                from umbel.jobs.parquet_output import convert

                with replacing(self._path) as file:
                    convert(self._lines, file, self._job, self.tally)
                self._is_litter = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_litter:
            with suppress(OSError):
                self._lines.unlink()
        self._file.close()

    def _earlier_job(
        self, seed: int | None, settings: dict[str, Any]
    ) -> tuple[Manifest, Tally] | None:
        manifest = read_manifest(self._manifest)
        difference = manifest and manifest.difference(seed, settings)
        written = [path for path in (self._path, self._lines) if self._has_content(path)]
        if not written:  # nothing can be lost; and whoever deletes an output wants a new one
            is_deleted = self._is_litter
            return (manifest, Tally()) if manifest and not (difference or is_deleted) else None
        way_out = "Choose another output, or replace it with --overwrite."
        if difference:
            raise OptionError(
                f"{self._name} was begun with {difference}. Repeat that command to resume it. "
                f"{way_out.replace('Choose', 'Otherwise choose')}"
            )
        tally = None
        if manifest and self._is_parquet and self._path in written:
            from umbel.jobs.parquet_output import tally_of

            tally = tally_of(self._path, manifest)
        elif manifest:
            with self._lines.open("rb") as file:
                tally = whole_lines(file, self._lines)
        if manifest is None or tally is None:
            raise OptionError(f"{written[0]} exists, and is not this job's. {way_out}")
        return manifest, tally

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
