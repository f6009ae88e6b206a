"""Chooses between Umbel's own families and transformers, from a model's config alone."""

from collections.abc import Collection
from pathlib import Path

from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.families import CONFIG, read_config
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.memory import check_memory
from umbel.errors import CheckpointError, OptionError, UnsupportedError
from umbel.extras import require
from umbel.model.ops import Parameter
from umbel.options import LoadOptions


def choose_config(folder: Path, options: LoadOptions) -> Family:
    """A `FallbackConfig` if transformers is to run the model."""
    unsupported = None
    if options.backend != "transformers":
        try:
            return read_config(folder)
        except UnsupportedError as error:
            unsupported = error
    path = folder / CONFIG
    if unsupported:
        why = f"Umbel cannot run {path} itself ({unsupported.reason})"
        refuse_options(options, f"{why}, and through transformers")
        require("transformers", f"{why}. To try it through transformers, it", CheckpointError)
    from umbel.checkpoints.transformers_models import read_fallback_config

    return read_fallback_config(path, unsupported)


def refuse_options(options: LoadOptions, preface: str) -> None:
    """Those that only Umbel's forward pass can honour."""
    for name, given in (
        ("backend", options.backend in ("native", "torch")),
        ("dtype", options.dtype in ("int8", "int4")),
        ("tensor_parallel", options.tensor_parallel > 1),
        ("compile", options.compile),
        ("cache_memory", options.cache_memory),
    ):
        if given:
            option = f"{name}={getattr(options, name)!r}"
            raise OptionError(f"{preface} {option} cannot apply. Leave it out.")


def check_before_download(source: str, options: LoadOptions, folder: Path) -> None:
    """A config may misstate its weights' precision, so `auto` counts as the narrowest."""
    config = choose_config(folder, options)
    if options.device == "cpu":
        dtype = "bfloat16" if options.dtype == "auto" else options.dtype
        parameters, is_own = parameters_of(config), not isinstance(config, FallbackConfig)
        check_memory(source, parameters, dtype, quantises=is_own, ranks=options.tensor_parallel)


def parameters_of(config: Family) -> Collection[Parameter]:
    if isinstance(config, FallbackConfig):
        return config.outline.parameters
    return config.architecture().parameters.values()
