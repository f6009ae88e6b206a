"""Taking connections, and closing those that are of no use.

uvicorn times a connection only between an answer and the next byte. asyncio's own accept loop
logs thousands of tracebacks when descriptors run out.
"""

import asyncio
import errno
import logging
import math
import socket
import time
from collections.abc import Callable, Collection
from typing import Any

_EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
_CROWDED_SECONDS = 1  # that an idle connection gets while others cannot be taken
_FLUSH_SECONDS = 60  # for a closed connection's client to read what is left
_QUIET_SECONDS = 60  # without a shortage, before another is logged


class Connections:
    def __init__(self, protocols: Collection[Any], timeout: float) -> None:
        """`protocols` is uvicorn's set of the open connections."""
        self._protocols, self._timeout = protocols, timeout or math.inf
        self._idle: dict[tuple[Any, Any], float] = {}  # by protocol and last request: since when
        self._last_shortage = -math.inf

    async def accept(self, listener: socket.socket, factory: Callable[[], Any]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(factory, connection)
            except OSError as error:  # any other is of one client that has gone
                if error.errno in _EXHAUSTED:
                    self._note_shortage(error)
                    self.close_idle(min(_CROWDED_SECONDS, self._timeout))
                await asyncio.sleep(0.05)

    def close_idle(self, seconds: float | None = None) -> None:
        """Those that have had no request in progress for so long. Half a request line is none."""
        now = time.monotonic()
        idle = ((p, p.cycle) for p in self._protocols if not p.cycle or p.cycle.response_complete)
        self._idle = {key: self._idle.get(key, now) for key in idle}
        for (protocol, _), since in self._idle.items():
            if now - since > self._timeout + _FLUSH_SECONDS:
                protocol.transport.abort()
            elif now - since > (seconds or self._timeout):
                protocol.transport.close()

    def _note_shortage(self, error: OSError) -> None:
        if time.monotonic() - self._last_shortage > _QUIET_SECONDS:
            logging.getLogger("umbel.server").warning(
                "New connections must wait: %s. Idle ones are being closed. Raise ulimit -n.",
                error.strerror,
            )
        self._last_shortage = time.monotonic()
