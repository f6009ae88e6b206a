"""A batch job's progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Self

import click

from umbel.jobs.lines import Tally

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_PER_LINE = 30.0


class BatchProgress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._bar: Progress | None = None
        self._resumed: int | None = None
        self._tally = Tally()
        self._start = self._shown = time.monotonic()

    def show(self, tally: Tally) -> None:
        self._tally, now = tally, time.monotonic()
        if self._resumed is None:
            self._begin(now)
        elif self._bar:
            self._bar.update(self._task, completed=tally.rows, description=self._status())
        elif now - self._shown > _SECONDS_PER_LINE:
            self._shown = now
            click.echo(self._status(), err=True)

    def summary(self, output: Path) -> str:
        done, seconds = self._tally.rows - (self._resumed or 0), time.monotonic() - self._start
        if self._resumed and not done:
            return f"{output} already has all {self._total:,} rows."
        rows = f"{done:,} row{'s' * (done != 1)}"
        return f"Wrote {rows} to {output} in {seconds:.1f} s, {done / seconds:,.1f} rows/s."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def _begin(self, now: float) -> None:
        self._resumed, self._start, self._shown = self._tally.rows, now, now
        if 0 < self._resumed < self._total:
            click.echo(f"Resuming after {self._resumed:,} of {self._total:,} rows.", err=True)
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TimeElapsedColumn

            columns = TimeElapsedColumn(), BarColumn(), "{task.description}"
            console = Console(stderr=True)
            self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
            self._task = self._bar.add_task(
                self._status(), total=self._total, completed=self._resumed
            )
            self._bar.start()

    def _status(self) -> str:
        """The rate is the whole run's, since rows come out in bursts."""
        rows, errors = self._tally.rows, self._tally.errors
        status = f"{rows:,} of {self._total:,} rows" + f", {errors:,} failed" * bool(errors)
        if not (done := rows - (self._resumed or 0)):
            return status
        rate = done / (time.monotonic() - self._start)
        left = timedelta(seconds=round((self._total - rows) / rate))
        return f"{status}, {rate:,.{1 if rate >= 1 else 3}f} rows/s, {left} left"
