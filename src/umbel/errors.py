"""The errors that Umbel raises. Each message names the cause and the way out."""

import warnings


class UmbelError(Exception):
    """The base of every error below."""


class OptionError(UmbelError, ValueError):
    """An option, argument or prompt is wrong."""


class CheckpointError(UmbelError):
    """A model cannot be found, read or run."""


class CapacityError(UmbelError):
    """One sequence alone does not fit in the KV cache."""


class UmbelWarning(UserWarning):
    """The work goes on, but perhaps not as was meant."""


def warn(message: str) -> None:
    warnings.warn(message, UmbelWarning, stacklevel=2)
