"""Batch jobs: a file of prompts in, a file of results out, on one machine or on Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from umbel.jobs.predictor import Predictor

__all__ = ["Predictor"]

if not TYPE_CHECKING:  # on first use, since it needs pyarrow

    def __getattr__(name: str) -> Any:
        if name != "Predictor":
            raise AttributeError(f"module 'umbel.jobs' has no attribute {name!r}")
        from umbel.extras import require

        require("ray", "Predictor")
        from umbel.jobs.predictor import Predictor

        return Predictor
