"""The errors that Umbel raises. Each message names the cause and the way out."""

import re
import warnings

# Line breaks, a terminal's control codes, and what UTF-8 cannot carry.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _one_line(message: str) -> str:
    """Messages quote names and values from files, which may hold anything."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], message)


class UmbelError(Exception):
    """The base of every error below. Its message is one line."""

    def __str__(self) -> str:
        return _one_line(super().__str__())


class OptionError(UmbelError, ValueError):
    """An option, argument or prompt is wrong."""


class CheckpointError(UmbelError):
    """A model cannot be found, read or run."""


class UnsupportedError(CheckpointError):
    """A sound config that Umbel's own families do not implement. transformers may."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message  # a clause that names what is not implemented


class CapacityError(UmbelError):
    """One sequence alone does not fit in the KV cache, or a device has run out of memory."""


class DeviceMemoryError(CapacityError):
    """It is no one request's fault, so trying again may help."""


class UmbelWarning(UserWarning):
    """The work goes on, but perhaps not as was meant."""


def cause_of(error: BaseException) -> str:
    """Someone else's error, to quote in a message."""
    return f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(". :")


def warn(message: str) -> None:
    warnings.warn(_one_line(message), UmbelWarning, stacklevel=2)
