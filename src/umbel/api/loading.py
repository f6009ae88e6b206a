"""`load`: a checkpoint, a runner for it, and an engine on that."""

import os
from typing import Any, NamedTuple

from umbel.api.backend_choice import Placement, place
from umbel.api.info import ModelInfo
from umbel.api.language_model import LanguageModel
from umbel.backends.native.runner import NativeRunner
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.errors import CheckpointError, OptionError
from umbel.options import LoadOptions
from umbel.protocols import Runner


class Started(NamedTuple):
    """A runner, and what `ModelInfo` says of it."""

    runner: Runner
    backend: str
    dtype: str
    device: str
    instruction_set: str
    threads: int
    weight_bytes: int
    cache_bytes: int


def load(source: str | os.PathLike[str], **options: Any) -> LanguageModel:
    """Open a model by hub name, folder, run directory or weights file.

    The options are `checkpoint`, `tokenizer`, `chat_template`, `adapter`, `revision`, `dtype`,
    `device`, `backend`, `threads`, `cache_memory`, `tensor_parallel` and `compile`: see
    docs/python.md and docs/devices.md.
    """
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"source={source!r}: should be a hub name or a path.")
    name, settings = os.fspath(source), LoadOptions.parse(options)
    placement = place(settings)
    if placement.backend == "torch":
        from umbel.api import torch_loading  # only this back end pays for importing PyTorch

        torch_loading.check_devices(settings, placement.device)  # before any download
    checkpoint = open_checkpoint(name, settings)
    started = start(name, checkpoint, settings, placement)
    return LanguageModel(checkpoint, started.runner, describe(name, checkpoint, settings, started))


def start(
    source: str,
    checkpoint: Checkpoint,
    settings: LoadOptions,
    placement: Placement,
    *,
    modest: bool = False,
) -> Started:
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
    return Started(runner, "native", dtype, "cpu", runner.isa, runner.threads, *sizes)


def describe(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, started: Started
) -> ModelInfo:
    model, limits = checkpoint.architecture, started.runner.limits
    layers = model.decoder.layers  # none are known of a module that runs its own forward pass
    return ModelInfo(
        source=source,
        folder=str(checkpoint.folder),
        family=model.family,
        parameters=checkpoint.parameters,
        dtype=started.dtype,
        checkpoint_dtype=checkpoint.dtype,
        weight_bytes=started.weight_bytes,
        layers=len(layers),
        width=model.decoder.hidden_size,
        feed_forward_width=layers[0].mlp.intermediate_size if layers else 0,
        heads=layers[0].mixer.heads if layers else 0,
        kv_heads=layers[0].mixer.kv_heads if layers else 0,
        head_size=layers[0].mixer.head_size if layers else 0,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        tokenizer=checkpoint.tokenizer.description,
        bos_token_id=checkpoint.bos_token_id,
        eos_token_ids=checkpoint.eos_token_ids,
        has_chat_template=checkpoint.chat_template is not None,
        backend=started.backend,
        instruction_set=started.instruction_set,
        threads=started.threads,
        cache_bytes=started.cache_bytes,
        cache_tokens=limits.page_count * limits.page_size if started.cache_bytes else 0,
        encoder_layers=max(len(model.encoder.layers), 1) if model.encoder else 0,
        adapter=str(checkpoint.adapter) if checkpoint.adapter else None,
        device=started.device,
        tensor_parallel=settings.tensor_parallel,
        compiled=settings.compile,
    )
