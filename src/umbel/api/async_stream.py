"""The asyncio forms. Nothing here blocks the event loop, tokenising included."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

from umbel.api.stream import Start, result_of
from umbel.engine.thread import check_process
from umbel.results import Event

_GATHER_SECONDS = 0.001  # for the engine to post the rest, and return to its kernels


async def _start_in_thread(start: Callable[[], Future[Any]]) -> Future[Any]:
    """If the task is cancelled meanwhile, so is the work, whenever the thread gets to start it."""
    started: Future[Future[Any]] = Future()

    def run() -> Future[Any]:
        started.set_result(start())
        return started.result()

    try:
        return await asyncio.to_thread(run)
    except asyncio.CancelledError:
        started.add_done_callback(lambda done: done.result().cancel())
        raise


async def outcome_of(start: Callable[[], Future[Any]]) -> Any:
    return await asyncio.wrap_future(await _start_in_thread(start))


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


class AsyncStream:
    """An async iterator of events. The work starts when it is first awaited."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._outcome: Future[Any] | None = None
        self._starting = asyncio.Lock()
        self._ended, self._process = False, os.getpid()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._ended:
            check_process(self._process)
            try:
                async with self._starting:
                    outcome = self._outcome or await self._begin()
                event = None if self._ended else await self._events.get()
            except BaseException:
                await self.aclose()
                raise
            if event is not None:
                return event
            await self.aclose()
            if not outcome.cancelled():
                outcome.result()
        raise StopAsyncIteration

    async def batches(self, most: int = 256) -> AsyncIterator[list[Event]]:
        """The events that have arrived, up to `most` at a time. No list is empty."""
        async for first in self:
            batch = [first]
            while len(batch) < most and not self._events.empty():
                if (event := self._events.get_nowait()) is None:
                    self._events.put_nowait(None)
                    break
                batch.append(event)
            yield batch
            if not self._events.empty():
                await asyncio.sleep(0)  # a backlog would otherwise keep other tasks waiting

    async def result(self) -> Any:
        """Wait for the end, and return what `agenerate` would have."""
        async for _ in self:
            pass
        return result_of(self._outcome)

    async def aclose(self) -> None:
        """Stop generating and free the pages, within a step."""
        self._ended = True
        self._events.put_nowait(None)  # for any other reader
        if self._outcome:
            self._outcome.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _begin(self) -> Future[Any]:
        loop, events, start = asyncio.get_running_loop(), self._events, self._start
        deliver = partial(mailbox_of(loop).post, loop, events.put_nowait)
        self._outcome = await _start_in_thread(lambda: start(deliver))
        self._outcome.add_done_callback(lambda _: deliver(None))
        weakref.finalize(self, self._outcome.cancel)
        return self._outcome
