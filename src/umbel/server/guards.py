"""Who may ask: the Host and Origin checks, and the API key."""

import ipaddress
import secrets
from collections.abc import Collection
from hashlib import sha256
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from umbel.server.errors import HttpError
from umbel.server.settings import ServerConfig


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_of(place: str) -> str:
    """Of an origin or a Host header, without the port. Empty if it is malformed."""
    try:
        return urlsplit(place if "://" in place else f"//{place}").hostname or ""
    except ValueError:
        return ""


class HostGuard:
    """Any web page can make a browser call a loopback server: with the page's own Origin, or with
    its own Host if the page's name is made to resolve here."""

    def __init__(self, app: ASGIApp, settings: ServerConfig) -> None:
        self._app = app
        self._hosts = set(map(host_of, settings.allow_host))
        self._origins = settings.allow_origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = self._objection(Headers(scope=scope)) if scope["type"] == "http" else None
        app = HttpError(403, message, code="foreign_host").response() if message else self._app
        await app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows(host):
            return f"The Host {host!r} is foreign. If it is yours, name it with --allow-host."
        if origin is None or self._knows(origin) or {origin, "*"} & set(self._origins):
            return None
        return (
            f"The Origin {origin!r} is foreign. Name it with --allow-host if it leads to this "
            "server, or with --allow-origin if its pages may call this server."
        )

    def _knows(self, place: str) -> bool:
        host = host_of(place)
        return is_loopback(host) or bool({host, "*"} & self._hosts)


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digest = sha256(key.encode()).digest()  # so that not even its length can be timed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            digest = sha256(key.strip().encode("latin-1")).digest()
            if not secrets.compare_digest(digest, self._digest) or scheme.lower() != "bearer":
                message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
                headers = {"www-authenticate": "Bearer"}
                app = HttpError(401, message, code="invalid_api_key", headers=headers).response()
        await app(scope, receive, send)
