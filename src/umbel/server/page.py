"""The playground's files. They are read once, so no request leads to the disk."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Were a model's text ever taken for markup, it could still run nothing and load nothing.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class StaticFile:
    def __init__(self, content: bytes, media_type: str) -> None:
        self._content, self._media_type = content, media_type

    async def get(self) -> Response:
        return Response(self._content, media_type=self._media_type, headers=_HEADERS)


def playground_files() -> dict[str, StaticFile]:
    """By their paths on the server."""
    found = {
        f"/playground/{file.name}": StaticFile(file.read_bytes(), _TYPES[suffix])
        for file in (files("umbel.server") / "playground").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }
    found["/"] = found.pop("/playground/index.html")
    return found
