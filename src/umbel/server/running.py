"""The server as a process: its socket, its start and its end."""

import asyncio
import math
import os
import socket
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

import uvicorn

import umbel
from umbel.errors import warn
from umbel.server.app import create_app
from umbel.server.connections import Connections
from umbel.server.guards import is_loopback
from umbel.server.lanes import Lanes
from umbel.server.settings import ServerConfig

_BACKLOG = 2048
_FAREWELL_SECONDS = 1  # for interrupted requests to say so
_EXIT_SECONDS = 2  # for the engine and the other threads to end


def listen(host: str, port: int) -> socket.socket:
    try:
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(places, key=lambda place: place[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise umbel.UmbelError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit it. asyncio would not set it on these, and tokens would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def warn_if_exposed(address: str, settings: ServerConfig) -> None:
    if not is_loopback(address) and not settings.api_key:
        warn(
            f"Anyone who can reach {address} can use this server. "
            "Set --api-key or UMBEL_API_KEY, or listen on 127.0.0.1."
        )


class Server(uvicorn.Server):
    """On a signal it takes no more requests, and lets those it has finish, up to a deadline."""

    def __init__(self, model: "umbel.LanguageModel", settings: ServerConfig, address: str) -> None:
        app = create_app(model, settings, loopback=is_loopback(address))
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, lifespan="off", ws="none"
        )
        super().__init__(config)
        self._admission, self._grace = app.state.admission, settings.shutdown_timeout
        self._trials, self._deadline = app.state.trials, math.inf
        self._connections = Connections(self.server_state.connections, settings.client_timeout)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(Lanes())
        await super().startup([])
        states = {"server_state": self.server_state, "app_state": self.lifespan.state}
        protocol: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        factory = partial(protocol, config=self.config, **states)
        (listener,) = sockets or []
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._connections.accept(listener, factory))

    async def on_tick(self, counter: int) -> bool:
        self._connections.close_idle()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._grace)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        enforcer = asyncio.create_task(self._enforce_deadline())
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)
        await self._trials.close()
        enforcer.cancel()

    async def _enforce_deadline(self) -> None:
        while time.monotonic() < self._deadline:
            await asyncio.sleep(0.05)
        self._admission.interrupt_all()
        await asyncio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def prepare(model: "umbel.LanguageModel") -> None:
    model.expect_others()
    # The library's warnings quote characters of prompts.
    warnings.filterwarnings("ignore", category=umbel.UmbelWarning)
    # The first grammar builds tables of the vocabulary, and holds the GIL while it does.
    with suppress(umbel.OptionError):
        model.generate([0], regex="a", max_tokens=0)


def exit_soon() -> None:
    """Every client has had its answer, so a step or a thread that goes on is not waited for."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()
