"""Starts a model on transformers' forward pass. Its weights are its own, and never change."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from umbel.api.info import LoadedRunner, describe
from umbel.api.language_model import LanguageModel
from umbel.backends.modules import probing
from umbel.backends.modules.runner import ModuleRunner
from umbel.backends.pytorch import devices
from umbel.checkpoints.checkpoint import Checkpoint
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.transformers_models import calling_transformers, load_module
from umbel.checkpoints.transformers_parts import adapted_module
from umbel.errors import CheckpointError, OptionError, cause_of, warn
from umbel.options import LoadOptions


def start(
    source: str,
    checkpoint: Checkpoint,
    settings: LoadOptions,
    device_name: str,
    dtype: str,
) -> LanguageModel:
    saved, device = checkpoint.saved, devices.find_device(device_name)
    assert isinstance(saved.config, FallbackConfig)
    blueprint = saved.config.blueprint
    if dtype == "bfloat16" and not devices.has_bfloat16(device):
        dtype = "float32"  # float16 could overflow
    module = hub_model = load_module(blueprint, saved.origin, devices.DTYPES[dtype])
    count = hub_model.num_parameters()
    if saved.adapter:
        module = adapted_module(hub_model, saved.adapter, blueprint.vocab_size)
    with devices.memory_for("the weights", device, "Use a narrower dtype or a smaller model"):
        # Always copies: a training run may write to the files that the weights are mapped from.
        for tensor in chain(module.parameters(), module.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
    with calling_transformers(f"run {source}"), torch.autocast(device.type, enabled=False):
        try:
            plain, vocab_size = probing.first_call(module, hub_model)
        except OptionError as error:  # its advice is for from_torch
            raise error.__cause__ or ValueError(cause_of(error)) from None
        if vocab_size != blueprint.vocab_size:
            raise ValueError(f"it gives {vocab_size} logits for {blueprint.vocab_size} tokens")
        if not checkpoint.architecture.encoder and probing.sees_ahead(plain, vocab_size):
            raise CheckpointError(
                f"In {source} a token attends to later ones, so it cannot write text a token at a "
                "time. Use a causal language model."
            )
        dialect = probing.with_its_cache(plain, checkpoint.architecture, dtype)
    is_slow = devices.multiplies_slowly(devices.DTYPES[dtype], device)
    _give_notice(source, blueprint.reason, caches=dialect.caches, slow_dtype=is_slow)
    threads = settings.threads or torch.get_num_threads()
    where = devices.describe(device), devices.instruction_set(), threads
    size = sum(parameter.nbytes for parameter in module.parameters())
    loaded = LoadedRunner(ModuleRunner(dialect, threads), "transformers", dtype, *where, size, 0)
    info = describe(source, checkpoint, settings, loaded)
    info = replace(info, parameters=count, **_shape(blueprint.hub_config))
    return LanguageModel(checkpoint, loaded.runner, info)


def _give_notice(source: str, reason: str | None, *, caches: bool, slow_dtype: bool) -> None:
    hint = " On this CPU, dtype='float32' reads prompts faster." if slow_dtype else ""
    if reason:
        warn(
            f"{source} runs through transformers, since {reason}. That is slower: it has none of "
            "Umbel's kernels, each sample or beam copies its prompt's cache, and requests share no "
            f"prefixes. Results may vary with the batch.{hint}"
        )
    if not caches:
        warn(f"{source}'s cache fails or changes its logits, so it runs without: slowly.")


def _shape(config: Any) -> dict[str, Any]:
    """For `ModelInfo`: 0 where the config has none of the usual names."""
    text = config if config.is_encoder_decoder else config.get_text_config()

    def size(*names: str) -> int:
        for name in names:
            with suppress(AttributeError, RuntimeError):  # the second if it varies by layer
                if type(value := getattr(text, name)) is int:
                    return value
        return 0

    width, heads = size("hidden_size"), size("decoder_attention_heads", "num_attention_heads")
    old_falcon = not getattr(text, "new_decoder_architecture", False)
    one_for_all = old_falcon and getattr(text, "multi_query", False)
    inner = "intermediate_size", "decoder_ffn_dim", "ffn_dim", "ffn_hidden_size", "d_ff", "n_inner"
    shape = {
        "layers": size("decoder_layers", "num_decoder_layers", "num_hidden_layers"),
        "width": width,
        "feed_forward_width": size(*inner),
        "experts": size("num_local_experts", "num_experts", "n_routed_experts"),
        "experts_per_token": size("num_experts_per_tok"),
        "heads": heads,
        "kv_heads": 1 if one_for_all else size("num_key_value_heads", "num_kv_heads") or heads,
        "head_size": size("head_dim", "d_kv") or (heads and width // heads),
    }
    if config.is_encoder_decoder:
        shape["encoder_layers"] = size("encoder_layers", "num_layers") or 1
    return shape
