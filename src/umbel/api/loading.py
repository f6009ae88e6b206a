"""`load`: a checkpoint, a runner for it, and an engine on that."""

import os
from typing import Any

from umbel.api.info import ModelInfo
from umbel.api.language_model import LanguageModel
from umbel.backends.native.runner import NativeRunner
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.errors import CheckpointError, OptionError
from umbel.options import LoadOptions


def load(source: str | os.PathLike[str], **options: Any) -> LanguageModel:
    """Open a model by hub name, folder, run directory or weights file.

    The options are `checkpoint`, `tokenizer`, `chat_template`, `adapter`, `revision`, `dtype`,
    `device`, `backend`, `threads` and `cache_memory`: see docs/python.md.
    """
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"source={source!r}: should be a hub name or a path.")
    settings = LoadOptions.parse(options)
    checkpoint = open_checkpoint(os.fspath(source), settings)
    model = checkpoint.architecture
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = checkpoint.dtype if checkpoint.dtype in ("bfloat16", "float16") else "float32"
    try:
        runner = NativeRunner(
            model,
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
    info = ModelInfo(
        source=os.fspath(source),
        folder=str(checkpoint.folder),
        family=model.family,
        parameters=checkpoint.parameters,
        dtype=dtype,
        checkpoint_dtype=checkpoint.dtype,
        weight_bytes=runner.weight_bytes,
        layers=len(model.layers),
        width=model.width,
        feed_forward_width=model.feed_forward_width,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        tokenizer=checkpoint.tokenizer.description,
        bos_token_id=checkpoint.bos_token_id,
        eos_token_ids=checkpoint.eos_token_ids,
        has_chat_template=checkpoint.chat_template is not None,
        backend="native",
        instruction_set=runner.isa,
        threads=runner.threads,
        cache_bytes=runner.cache_bytes,
        cache_tokens=runner.limits.page_count * runner.limits.page_size,
        encoder_layers=len(model.encoder),
        adapter=str(checkpoint.adapter) if checkpoint.adapter else None,
    )
    return LanguageModel(checkpoint, runner, info)
