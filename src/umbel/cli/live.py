"""Several samples growing at once on a terminal."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from umbel.cli.samples import SampleText, print_in_order, visible

_SECONDS_PER_FRAME = 0.08  # drawing shares the cores with the model


def watch(samples: Sequence[SampleText], updates: Iterable[None]) -> None:
    console = Console()
    next_frame = 0.0
    try:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            for _ in updates:
                if time.monotonic() >= next_frame:
                    live.update(_frame(samples, console), refresh=True)
                    next_frame = time.monotonic() + _SECONDS_PER_FRAME
    finally:  # the live view is wiped, so an interruption must not lose the text
        print_in_order([sample for sample in samples if sample.text or sample.finished], ())


def _frame(samples: Sequence[SampleText], console: Console) -> Group:
    """The last lines of as many samples as fit."""
    room = console.height - 2
    fit = max(room // 4, 1)
    if len(samples) > fit:
        samples = [sample for sample in samples if not sample.finished][:fit]
    lines = []
    for sample in samples:
        heading = sample.heading.splitlines()
        height = max(room // len(samples) - len(heading) - 1, 1)
        echo, text = (part[-height * console.width :] for part in (sample.echo, sample.text))
        body = Text.assemble((visible(echo), "dim"), visible(text))
        lines += [Text(line, "bold") for line in heading]
        lines += [*list(body.wrap(console, console.width))[-height:], Text()]
    return Group(*lines)
