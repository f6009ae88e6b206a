"""Prints completions as they grow, and with `--stats` how long they took."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import click

from umbel.results import Completion, Event, Generation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class SampleText:
    heading: str
    echo: str
    text: str = ""
    finished: bool = False


def visible(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def quoted(text: str) -> str:
    """On one line, with its spaces plain to see."""
    return '"' + visible(text).replace("\n", "\\n").replace("\t", "\\t") + '"'


def blank_samples(echoes: Sequence[str], n: int) -> list[SampleText]:
    """`echoes` has what to print before the completions of each prompt."""
    return [
        SampleText(_heading(prompt, len(echoes), index, n), echo)
        for prompt, echo in enumerate(echoes)
        for index in range(n)
    ]


def grow(samples: Sequence[SampleText], events: Iterable[Event], n: int) -> Iterator[None]:
    """Apply the events, yielding after each."""
    for event in events:
        assert event.index is not None
        sample = samples[event.prompt_index * n + event.index]
        sample.text += event.text
        sample.finished = event.finish_reason is not None
        yield


def with_calls(reply: Completion | Event, *, after: str = "") -> str:
    """Its content, and each call as a line of JSON. `after` is what stands before them."""
    text = reply.content
    for call in reply.tool_calls:
        text += "\n" * bool(after + text) + json.dumps(asdict(call), ensure_ascii=False)
    return text


def as_replies(events: Iterable[Event]) -> Iterator[Event]:
    """With the answer and the calls for their text. The reasoning is left out."""
    last: dict[tuple[int, int | None], str] = {}  # by completion, its latest text
    for event in events:
        key = event.prompt_index, event.index
        if text := with_calls(event, after=last.get(key, "")):
            last[key] = text
        yield replace(event, text=text)


def showing_reasoning(events: Iterable[Event]) -> Iterator[Event]:
    """One completion's events. Its reasoning is written, dimmed, to stderr."""
    is_open = False
    for event in events:
        if event.reasoning:
            click.secho(visible(event.reasoning), dim=True, nl=False, err=True)
            is_open = True
        if is_open and (event.content or event.tool_calls or event.finish_reason):
            click.echo(err=True)
            is_open = False
        yield event


def print_in_order(samples: Sequence[SampleText], updates: Iterable[None]) -> None:
    """The first unfinished sample streams, and the later ones wait their turn."""
    more = iter(updates)
    next(more, None)  # a request that fails at once prints nothing
    show = visible if sys.stdout.isatty() else str
    for sample in samples:
        _write("\n" * (sample is not samples[0]) + sample.heading + show(sample.echo))
        written = 0
        try:
            while True:
                _write(show(sample.text[written:]))
                written = len(sample.text)
                if sample.finished or next(more, True):
                    break
        finally:
            _write("\n")


def _heading(prompt: int, prompts: int, index: int, n: int) -> str:
    heading = f"=== Prompt {prompt + 1} ===\n" if prompts > 1 and index == 0 else ""
    return heading + (f"=== Sample {index + 1} ===\n" if n > 1 else "")


def _write(text: str) -> None:
    if text:
        sys.stdout.write(text)
        sys.stdout.flush()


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
        made = sum(len(c.tokens) for generation in generations for c in generation.completions)
        first, total = (self._first or self._last) - self._start, self._last - self._start
        return (
            f"{read} prompt tokens ({cached} cached), first token after {first:.2f} s; "
            f"{made} new tokens in {total:.2f} s, {made / total:.1f} tokens/s; "
            f"seed {generations[0].seed}"
        )
