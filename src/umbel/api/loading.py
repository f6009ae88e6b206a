"""`load`: a checkpoint, a runner for it, and an engine on that."""

import os
from typing import Unpack

from umbel.api.arguments import LoadArgs
from umbel.api.backend_choice import Placement, place
from umbel.api.info import LoadedRunner, describe
from umbel.api.language_model import LanguageModel
from umbel.backends.native.runner import NativeRunner
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.errors import CheckpointError, OptionError
from umbel.options import LoadOptions


def load(source: str | os.PathLike[str], **options: Unpack[LoadArgs]) -> LanguageModel:
    """Open a model by hub name, folder, run directory or weights file. See docs/python.md."""
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"source={source!r}: should be a hub name or a path.")
    name, settings = os.fspath(source), LoadOptions.parse(options)
    placement = place(settings)
    if placement.backend == "torch":
        from umbel.api import torch_loading  # only this back end pays for importing PyTorch

        torch_loading.check_devices(settings, placement.device)  # before any download
    checkpoint = open_checkpoint(name, settings)
    loaded = start(name, checkpoint, settings, placement)
    return LanguageModel(checkpoint, loaded.runner, describe(name, checkpoint, settings, loaded))


def start(
    source: str,
    checkpoint: Checkpoint,
    settings: LoadOptions,
    placement: Placement,
    *,
    modest: bool = False,
) -> LoadedRunner:
    """A `modest` runner leaves most of a GPU's memory to others."""
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = checkpoint.dtype if checkpoint.dtype in ("bfloat16", "float16") else "float32"
    if placement.backend == "torch":
        from umbel.api import torch_loading

        return torch_loading.start(source, checkpoint, settings, placement.device, dtype, modest)
    try:
        runner = NativeRunner(
            checkpoint.architecture,
            checkpoint.weights,
            dtype=dtype,
            threads=settings.threads,
            cache_memory=settings.cache_memory,
        )
    except MemoryError:
        raise CheckpointError(
            f"{source} has {checkpoint.parameters:,} parameters, and the system refused the memory "
            f"for them in {dtype}. Use a narrower dtype or a smaller model."
        ) from None
    sizes = runner.weight_bytes, runner.cache_bytes
    return LoadedRunner(runner, "native", dtype, "cpu", runner.isa, runner.threads, *sizes)
