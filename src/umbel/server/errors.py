"""Every failure as a status and OpenAI's error object."""

import logging
import re
import traceback
from collections.abc import Mapping
from typing import Any, Self

from fastapi.responses import JSONResponse

import umbel
from umbel.errors import DeviceMemoryError
from umbel.openai_api.fields import FieldError, as_overflow
from umbel.options import Options

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def detached(self) -> Self:
        """Without the frames that it came through, which hold a request's memory."""
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, FieldError):
        status = 404 if error.code == "model_not_found" else 400
        return HttpError(status, error.args[0], param=error.param, code=error.code)
    message = str(error)
    if isinstance(error, DeviceMemoryError):
        return HttpError(503, message, code="out_of_memory")
    if (overflow := as_overflow(message)) or isinstance(error, umbel.CapacityError):
        return HttpError(400, overflow or message, code="context_length_exceeded")
    if isinstance(error, umbel.OptionError):
        subject = re.split(r"\W", message, maxsplit=1)[0]
        return HttpError(400, message, param=subject if subject in Options.model_fields else None)
    if isinstance(error, umbel.UmbelError):
        return HttpError(500, message)
    # Where it happened, without its message, which may quote a prompt.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("umbel.server").error("A request failed with %s:\n%s", kind, frames)
    return HttpError(500, f"The server failed with {kind}. Its log says where.")
