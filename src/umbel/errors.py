"""The errors that Umbel raises. Each message names the cause and the way out."""


class UmbelError(Exception):
    """The base of every error below."""


class OptionError(UmbelError, ValueError):
    """An option, argument or prompt is wrong."""


class CheckpointError(UmbelError):
    """A model cannot be found, read or run."""


class CapacityError(UmbelError):
    """One sequence alone does not fit in the KV cache."""
