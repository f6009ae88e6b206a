"""Requests in progress. One ends early if its client leaves or stalls, or the server must."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from umbel.openai_api.fields import Json
from umbel.server import lanes
from umbel.server.errors import HttpError, as_http_error
from umbel.server.metrics import Metrics
from umbel.server.settings import ServerConfig

Parsed = TypeVar("Parsed")
Handler: TypeAlias = Callable[["Exchange"], Awaitable[None]]

DONE = b"data: [DONE]\n\n"  # it ends a stream whose events have no types
_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see
_SLICE = 2**16  # bytes for one write, so that little is buffered for a client that does not read
_JSON_DEPTH = 64
_BODIES = 8  # large bodies in progress may add up to so many times the limit for one
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        settings: ServerConfig,
        others: Iterable["Exchange"],
    ) -> None:
        self.large_bytes = 0  # of its body, if that is large
        self._others = others
        self.started = time.monotonic()
        self.streaming = False
        self.failure_events: Callable[[Json], Iterable[Json]] = lambda body: [body]
        self._scope, self._receive, self._send, self._settings = scope, receive, send, settings
        self._responding = False
        self._interruption = asyncio.timeout(None)  # never by itself; see `interrupt`
        self._reason: HttpError | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, handler: Handler) -> HttpError | None:
        """Returns the failure, if any, for `report`. By then the handler has let go of all."""
        lanes.reset()
        try:
            async with self._interruption:
                await handler(self)
        except Exception as error:
            return (self._reason or as_http_error(error)).detached()
        finally:
            if self._watcher:
                self._watcher.cancel()
        return None

    def interrupt(self, reason: HttpError) -> None:
        """Cancel the handler, wherever it waits, and so its work in the engine."""
        if self._reason is None:
            self._reason = reason
            self._interruption.reschedule(0)

    async def report(self, error: HttpError) -> None:
        if self.streaming:
            events = b"".join(map(_event, self.failure_events(error.body)))
            await self._send({"type": "http.response.body", "body": events})
        elif not self._responding:  # else half a body has gone, and the connection is closed
            await error.response()(self._scope, self._receive, self._send)

    async def read(self, parse: Callable[[Json], Parsed]) -> Parsed:
        """Receive the body, and parse it off the event loop."""
        limit, body, more = self._settings.max_body, bytearray(), True
        declared = int(Headers(scope=self._scope).get("content-length", 0))
        while more and max(declared, len(body)) <= limit:
            message = await self._patiently(self._receive(), "sent nothing")
            if message["type"] == "http.disconnect":
                raise HttpError(_CLIENT_LEFT, "The client left.")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > lanes.LARGE_BODY:
                self._count_as_large(len(body))
        if max(declared, len(body)) > limit:
            raise HttpError(413, f"The body is above the limit of {limit:,} bytes (--max-body).")
        self._watcher = asyncio.create_task(self._watch())
        return await asyncio.to_thread(lambda: parse(_parse_body(body)))

    async def send_json(self, make: Callable[[], Json]) -> None:
        """The answer may be large, so it is made off the event loop."""
        body = await asyncio.to_thread(lambda: _encoded(make()))
        await self._start({"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_events(self, events: Iterable[Json], *, last: bytes | None = None) -> None:
        """With `last`, the stream ends, in those bytes."""
        if not self.streaming:
            await self._start(_EVENT_HEADERS)
            self.streaming = True
        await self._write(b"".join(map(_event, events)) + (last or b""), last=last is not None)

    def _count_as_large(self, size: int) -> None:
        lanes.choose("large")
        self.large_bytes, limit = size, _BODIES * self._settings.max_body
        if sum(exchange.large_bytes for exchange in self._others) > limit:
            self.large_bytes = 0
            raise _busy(f"Large requests in progress have {limit:,} bytes ({_BODIES} x --max-body)")

    async def _start(self, headers: dict[str, str]) -> None:
        start = {"type": "http.response.start", "status": 200, "headers": Headers(headers).raw}
        await self._patiently(self._send(start), "read nothing")
        self._responding = True

    async def _write(self, data: bytes | bytearray, *, last: bool) -> None:
        # Events stay whole, so that an error can follow any write.
        size = len(data) + 1 if self.streaming else _SLICE
        for start in range(0, len(data), size):
            more = not last or start + size < len(data)
            part = {"type": "http.response.body", "body": bytes(data[start : start + size])}
            await self._patiently(self._send(part | {"more_body": more}), "read nothing")

    async def _patiently(self, step: Awaitable[Parsed], failing: str) -> Parsed:
        seconds = self._settings.client_timeout
        try:
            async with asyncio.timeout(seconds or None):
                return await step
        except TimeoutError:
            message = f"The client {failing} for {seconds:g} seconds (--client-timeout)."
            raise HttpError(408, message, headers={"connection": "close"}) from None

    async def _watch(self) -> None:
        await self._receive()  # after the body, the only message is the disconnection
        self.interrupt(HttpError(_CLIENT_LEFT, "The client left."))


def _parse_body(body: bytes | bytearray) -> Json:
    """NaN is let through, so that the field that holds it is refused by name."""
    too_deep = HttpError(400, f"The JSON nests deeper than the limit of {_JSON_DEPTH} levels.")
    try:
        fields = from_json(body, cache_strings=False)  # unlike json, it refuses lone surrogates
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The body should be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(_JSON_DEPTH):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return fields


def _encoded(answer: Json) -> bytearray:
    """An iterator is written as a list, an item at a time. So its items never all exist at once,
    and the encoder, which keeps the GIL, never holds up the engine for long."""
    body = bytearray(b"{")
    for name, value in answer.items():
        body += f"{',' * (len(body) > 1)}{_to_json(name)}:".encode()
        if isinstance(value, Iterator):
            body += b"["
            for index, item in enumerate(value):
                body += f"{',' * (index > 0)}{_to_json(item)}".encode()
            body += b"]"
        else:
            body += _to_json(value).encode()
    body += b"}"
    return body


def _busy(reason: str) -> HttpError:
    message = f"{reason}. Try again shortly."
    return HttpError(429, message, code="queue_full", headers={"retry-after": "1"})


def _event(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {_to_json(data)}\n\n".encode()


class Admission:
    def __init__(self, settings: ServerConfig, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._admitted: set[Exchange] = set()
        metrics.in_progress.set_function(self._admitted.__len__)

    async def serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._settings, self._admitted)
        failure: HttpError | None
        if len(self._admitted) >= (limit := self._settings.max_queue):
            failure = _busy(f"The queue is full, at {limit:,} requests (--max-queue)")
        else:
            self._admitted.add(exchange)
            try:
                failure = await exchange.run(handler)
            finally:
                self._admitted.remove(exchange)
        self._metrics.count_request(scope["path"], failure.status if failure else 200)
        if failure:
            await exchange.report(failure)

    def interrupt_all(self) -> None:
        for exchange in self._admitted:
            exchange.interrupt(HttpError(503, "The server is shutting down.", code="shutdown"))


@dataclass
class Endpoint:
    """An ASGI application. A route that is a function would not hear of a client that leaves."""

    admission: Admission
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.admission.serve(self.handler, scope, receive, send)
