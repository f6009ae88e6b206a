"""A batch job's progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Self

import click

from umbel.jobs.lines import Tally

_SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.5, 30.0


class BatchProgress:
    """Drawn by the clock and not by the row, since rows come out in bursts."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._resumed, self._start = 0, 0.0
        self._latest = Tally(), 0.0  # and when
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._draw if sys.stderr.isatty() else self._log)

    def show(self, tally: Tally) -> None:
        self._latest = tally, time.monotonic()
        if self._thread.ident is None:
            self._resumed, self._start = tally.rows, self._latest[1]
            if 0 < tally.rows < self._total:
                click.echo(f"Resuming after {tally.rows:,} of {self._total:,} rows.", err=True)
            self._thread.start()

    def summary(self, output: Path, count: int) -> str:
        """`count` is the input's rows, of which a limit may have left some."""
        has, seconds = self._latest[0].rows, time.monotonic() - self._start
        done, rest = has - self._resumed, " Without --limit, the job carries on." * (has < count)
        if self._resumed and not done:
            share = f"{has:,} of" if rest else "all"
            return f"{output} already has {share} {count:,} rows.{rest}"
        rows = f"{done:,} row{'s' * (done != 1)}"
        return f"Wrote {rows} to {output} in {seconds:.1f} s, {done / seconds:,.1f} rows/s.{rest}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _log(self) -> None:
        while not self._ended.wait(_SECONDS_PER_LINE):
            click.echo(self._status(), err=True)

    def _draw(self) -> None:
        from rich.console import Console  # only a terminal pays for importing rich
        from rich.progress import BarColumn, Progress, TimeElapsedColumn

        columns = TimeElapsedColumn(), BarColumn(), "{task.description}"
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
            task, ended = bar.add_task("", total=self._total), False
            while not ended:
                ended = self._ended.is_set()
                rows = self._latest[0].rows
                bar.update(task, completed=rows, description=self._status(), refresh=True)
                self._ended.wait(_SECONDS_PER_FRAME)

    def _status(self) -> str:
        (rows, errors, *_), then = self._latest
        status = f"{rows:,} of {self._total:,} rows" + f", {errors:,} failed" * bool(errors)
        if rows == self._resumed or then == self._start:
            return status
        rate = (rows - self._resumed) / (then - self._start)
        left = timedelta(seconds=round((self._total - rows) / rate))
        return f"{status}, {rate:,.{1 if rate >= 1 else 3}f} rows/s, {left} left"
