"""`--stats`: how long a generation took."""

import time
from collections.abc import Iterable, Iterator, Sequence

import click

from umbel.results import Event, Generation


def stats_flag() -> click.Option:
    return click.Option(["--stats"], is_flag=True, help="Report the speed and the seed on stderr.")


class Clock:
    def __init__(self) -> None:
        self._start = self._last = time.perf_counter()
        self._first: float | None = None

    def watch(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            self._last = time.perf_counter()
            self._first = self._first or self._last
            yield event

    def report(self, generations: Sequence[Generation]) -> str:
        read = sum(len(generation.prompt_tokens) for generation in generations)
        cached = sum(generation.cached_tokens for generation in generations)
        made = sum(
            len(each.tokens) for generation in generations for each in generation.completions
        )
        first, total = (self._first or self._last) - self._start, self._last - self._start
        return (
            f"{read} prompt tokens ({cached} cached), first token after {first:.2f} s; "
            f"{made} new tokens in {total:.2f} s, {made / total:.1f} tokens/s; "
            f"seed {generations[0].seed}"
        )
