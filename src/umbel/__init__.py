"""Umbel reads a prompt once and grows many continuations from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from umbel.errors import CapacityError, CheckpointError, OptionError, UmbelError, UmbelWarning
from umbel.results import Alternative, Completion, Event, Generation, ToolCall

if TYPE_CHECKING:
    from umbel.api.adapters import AdapterInfo
    from umbel.api.arrays import TokenArrays, to_arrays
    from umbel.api.async_stream import AsyncStream
    from umbel.api.branch import Branch
    from umbel.api.info import ModelInfo, Statistics
    from umbel.api.language_model import LanguageModel
    from umbel.api.loading import load
    from umbel.api.stream import Stream
    from umbel.live import from_torch
    from umbel.patching import patch, unpatch

__version__ = "0.2.0"

__all__ = ["AsyncStream", "Branch", "LanguageModel", "Stream", "from_torch", "load"]
__all__ += ["Alternative", "Completion", "Event", "Generation", "ModelInfo", "Statistics"]
__all__ += ["AdapterInfo", "TokenArrays", "ToolCall", "patch", "to_arrays", "unpatch"]
__all__ += ["CapacityError", "CheckpointError", "OptionError", "UmbelError", "UmbelWarning"]

# Imported on first use, so that `import umbel` and `umbel --help` stay quick.
_MODULE_OF = {
    "AdapterInfo": "api.adapters",
    "AsyncStream": "api.async_stream",
    "Branch": "api.branch",
    "LanguageModel": "api.language_model",
    "ModelInfo": "api.info",
    "Statistics": "api.info",
    "Stream": "api.stream",
    "TokenArrays": "api.arrays",
    "to_arrays": "api.arrays",
    "from_torch": "live",
    "load": "api.loading",
    "patch": "patching",
    "unpatch": "patching",
}

if not TYPE_CHECKING:  # a type checker would take every misspelt name for an attribute

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'umbel' has no attribute {name!r}")
        return getattr(import_module(f"umbel.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
