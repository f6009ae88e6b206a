"""The requests in progress: how many there may be, and how they are ended."""

from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from umbel.server.errors import HttpError
from umbel.server.exchange import Exchange, Handler
from umbel.server.metrics import Metrics
from umbel.server.settings import ServerConfig


class Admission:
    def __init__(self, settings: ServerConfig, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._admitted: set[Exchange] = set()
        metrics.in_progress.set_function(self._admitted.__len__)

    async def serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, limit = Exchange(scope, receive, send, self._settings), self._settings.max_queue
        failure: HttpError | None
        if len(self._admitted) >= limit:
            message = f"The queue is full, at {limit:,} requests (--max-queue). Try again shortly."
            failure = HttpError(429, message, code="queue_full", headers={"retry-after": "1"})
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
