"""Chooses between Umbel's own families and transformers, from a model's config alone."""

from pathlib import Path

from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.families import CONFIG, read_config
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.memory import check_memory
from umbel.errors import CheckpointError, OptionError, UnsupportedError
from umbel.extras import require
from umbel.options import LoadOptions


def choose_config(folder: Path, options: LoadOptions) -> Family:
    """A `FallbackConfig` if transformers is to run the model."""
    path, reason, subject = folder / CONFIG, None, "backend='transformers'"
    if options.backend != "transformers":
        try:
            return read_config(folder)
        except UnsupportedError as error:
            reason = error.reason
            subject = f"{reason}, and its fallback for {path}"
    _refuse_options(options, subject)
    require("transformers", subject, CheckpointError)
    from umbel.checkpoints.transformers_models import read_fallback_config

    return read_fallback_config(path, reason)


def check_before_download(source: str, options: LoadOptions, folder: Path) -> None:
    """Refuses a model that cannot run, or cannot fit in the host's memory."""
    config = choose_config(folder, options)
    least = "bfloat16"  # that "auto" may turn out to be
    if config.quantization_config:
        from umbel.checkpoints.quantisation.config import formats_of  # only such a model pays

        formats_of(config.quantization_config, folder / CONFIG)
        least = "int4"
    if options.device != "cpu":
        return
    dtype = least if options.dtype == "auto" else options.dtype
    if isinstance(config, FallbackConfig):
        check_memory(source, config.blueprint.parameters, dtype, falls_back=True, warns=False)
    else:
        parameters = config.architecture().parameters.values()
        check_memory(source, parameters, dtype, ranks=options.tensor_parallel, warns=False)


def _refuse_options(options: LoadOptions, subject: str) -> None:
    """Those that only Umbel's forward pass can honour."""
    for name, given in (
        ("backend", options.backend in ("native", "torch")),
        ("dtype", options.dtype in ("int8", "int4")),
        ("tensor_parallel", options.tensor_parallel > 1),
        ("draft", options.draft),
        ("compile", options.compile),
        ("kernels", options.kernels != "auto"),
        ("cache_memory", options.cache_memory),
    ):
        if given:
            option = f"{name}={getattr(options, name)!r}"
            raise OptionError(f"{subject} cannot honour {option}. Leave it out.")
