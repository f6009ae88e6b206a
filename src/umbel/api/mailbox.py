"""Hands items from the engine's thread to an event loop, a step's worth at a time.

Waking the loop for each item would pass it the GIL each time, and so hold up the next step.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

_GATHER_SECONDS = 0.001  # for the engine to post the rest, and return to its kernels


class Mailbox:
    def __init__(self) -> None:
        self._letters: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._due = False

    def post(
        self, loop: asyncio.AbstractEventLoop, receive: Callable[[Any], None], item: Any
    ) -> None:
        """From any thread. The loop calls `receive(item)`, in the order of posting."""
        if loop.is_closed():
            self._letters.clear()  # they would keep it alive
            return
        self._letters.append((receive, item))
        if not self._due:
            self._due = True
            with suppress(RuntimeError):  # it has closed just now
                loop.call_soon_threadsafe(loop.call_later, _GATHER_SECONDS, self._deliver)

    def _deliver(self) -> None:
        self._due = False  # first, so that a letter posted from here on is not left behind
        for _ in range(len(self._letters)):
            receive, item = self._letters.popleft()
            receive(item)


_MAILBOXES: WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox] = WeakKeyDictionary()


def mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox:
    return _MAILBOXES.setdefault(loop, Mailbox())
