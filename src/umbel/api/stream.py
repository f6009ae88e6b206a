"""Events as they happen. Dropping a stream stops its work."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeAlias

from umbel.engine.thread import check_process
from umbel.errors import UmbelError
from umbel.results import Event

# Starts the work, with somewhere to send its events. The future gets what `generate` would return.
Start: TypeAlias = Callable[[Callable[[Event], None]], Future[Any]]


def result_of(outcome: Future[Any] | None) -> Any:
    if outcome is None or outcome.cancelled():
        raise UmbelError("The stream was closed before it ended, so it has no result.")
    return outcome.result()


class Stream:
    """An iterator of events."""

    def __init__(self, start: Start) -> None:
        events: SimpleQueue[Event | None] = SimpleQueue()
        self._events = events
        self._start = start  # keeps the model alive
        self._ended, self._process = False, os.getpid()
        self._outcome = start(events.put)
        self._outcome.add_done_callback(lambda _: events.put(None))
        weakref.finalize(self, self._outcome.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if not self._ended:
            check_process(self._process)
            try:
                event = self._events.get()
            except BaseException:  # Ctrl-C
                self.close()
                raise
            if event is not None:
                return event
            self._ended = True
            self._events.put(None)  # for any other reader
            if not self._outcome.cancelled():
                self._outcome.result()
        raise StopIteration

    def result(self) -> Any:
        """Wait for the end, and return what `generate` would have."""
        for _ in self:
            pass
        return result_of(self._outcome)

    def close(self) -> None:
        """Stop generating and free the pages, within a step."""
        self._ended = True
        self._outcome.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
