"""Guesses which known model a live module is. Only its logits can confirm the guess."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from umbel.checkpoints.families import hub_config, parse_config
from umbel.checkpoints.families.base import Conventions, Family, TokenIds
from umbel.checkpoints.families.registry import FAMILIES
from umbel.checkpoints.families.wrappers import text_config
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.sampling_defaults import of_generation_config
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.tokenizer_files import TokenizerFiles
from umbel.checkpoints.training.lightgpt import open_lightgpt
from umbel.checkpoints.training.llama2c import open_llama2c
from umbel.checkpoints.training.nanogpt import open_nanogpt
from umbel.checkpoints.training.run_directory import RunModel
from umbel.checkpoints.training.run_names import by_role
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError
from umbel.live.weights import LiveTensor, live_weights, without_peft
from umbel.model.architecture import Architecture, Stack
from umbel.model.weights import Tensor

_HEADS = "num_heads", "n_heads", "n_head", "num_attention_heads"
_CONTEXT = "max_position_embeddings", "n_positions", "context_length", "block_size", "max_seq_len"
_USUAL_CONTEXT = 1024  # for a module that does not say


class Opaque(Family):
    """All that is known of a module that runs its own forward pass."""

    name: str
    vocab_size: int
    context_length: int
    has_encoder: bool

    def architecture(self) -> Architecture:
        stack = Stack(0, [], None)
        encoder = stack if self.has_encoder else None
        return Architecture(self.name, self.vocab_size, self.context_length, stack, False, encoder)


def is_hub_model(module: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(without_peft(module)).__mro__)


def recognise(module: torch.nn.Module, text: TokenizerFiles) -> SavedModel:
    """Raises CheckpointError if it is none that Umbel knows."""
    model: Any = without_peft(module)
    origin, tensors = Path(type(model).__name__), live_weights(model)
    if not is_hub_model(model):
        return replace(_trained(model, tensors, origin, text), find_tokenizer=lambda: text)
    if (kind := text_config(values := model.config.to_dict())["model_type"]) not in FAMILIES:
        raise CheckpointError(f"Umbel has no family {kind!r}.")
    config = hub_config(values, origin)
    if config.quantization_config:
        raise CheckpointError("its weights are quantised.")
    architecture = config.architecture()
    if architecture.context_length < config.raw.get("max_position_embeddings", 0):
        raise CheckpointError("its positions change with the length.")  # only its own code follows
    needed = {config.place_of(name).name for name in architecture.parameters}
    for name, buffer in model.named_buffers():  # some families keep a few weights in these
        if bare_name(name, config.prefix) in needed:
            tensors[name] = LiveTensor.of(buffer)
    return saved_model(origin, config, tensors, lambda: text, **_generation_settings(model))


def outline(module: Any, text: TokenizerFiles, vocab_size: int) -> SavedModel:
    model, is_hub = without_peft(module), is_hub_model(module)
    context = _setting(model, *_CONTEXT)
    config = Opaque(
        name=model.config.model_type if is_hub else name_of(model),
        vocab_size=vocab_size,
        context_length=context or _USUAL_CONTEXT,
        has_encoder=is_hub and bool(model.config.is_encoder_decoder),
        **_token_ids(model.config if is_hub else None).model_dump(),
    )
    conventions = Conventions(slides=not is_hub, any_length=not context)
    saved = SavedModel(Path(name_of(model)), config, {}, lambda: text, conventions)
    return replace(saved, **_generation_settings(model))


def name_of(module: object) -> str:
    return getattr(module, "__name__", type(module).__name__)


def _token_ids(config: object) -> TokenIds:
    return TokenIds(**{name: getattr(config, name, None) for name in TokenIds.model_fields})


def _generation_settings(model: object) -> dict[str, Any]:
    config = getattr(model, "generation_config", None)
    defaults = of_generation_config(getattr(config, "__dict__", {}))
    return {"token_ids": _token_ids(config), "sampling_defaults": defaults}


def _trained(
    model: Any, tensors: dict[str, Tensor], origin: Path, text: TokenizerFiles
) -> SavedModel:
    """The arguments that a script would have saved, from the tensors' shapes and the attributes."""
    shapes = {bare_name(name): tensor.shape for name, tensor in tensors.items()}
    heads, context = _setting(model, *_HEADS), _setting(model, *_CONTEXT)

    def saved(**arguments: object) -> Contents:
        return Contents(tensors, {"model_args": arguments})

    def layers(ending: str) -> int:
        return sum(name.endswith(ending) for name in shapes)

    if "transformer.wte.weight" in shapes and "transformer.wpe.weight" in shapes:
        (vocab, width), (block, _) = (shapes[f"transformer.{n}.weight"] for n in ("wte", "wpe"))
        sizes = {"vocab_size": vocab, "n_embd": width, "block_size": block, "n_head": heads}
        bias = "transformer.ln_f.bias" in shapes
        return open_nanogpt(origin, saved(**sizes, n_layer=layers("ln_1.weight"), bias=bias))
    if "tok_embeddings.weight" in shapes:
        vocab, width = shapes["tok_embeddings.weight"]
        sizes = {"vocab_size": vocab, "dim": width, "max_seq_len": context, "n_heads": heads}
        sizes |= {"n_kv_heads": _setting(model, "n_kv_heads"), "n_layers": layers("wq.weight")}
        return open_llama2c(origin, saved(**sizes, norm_eps=_setting(model, "eps") or 1e-5))
    if "body.0.mlp.layers.0.weight" in shapes and "token_embeddings.weight" in shapes:
        vocab, width = shapes["token_embeddings.weight"]
        sizes = {"vocabulary_size": vocab, "embedding_dimensions": width, "num_heads": heads}
        sizes["feed_forward_ratio"] = shapes["body.0.mlp.layers.0.weight"][0] // width
        sizes |= {"num_layers": layers("norm1.weight"), "eos_index": _setting(model, "eos_index")}
        return open_lightgpt(origin, saved(**sizes))
    roles = by_role(tensors, origin)
    if not {"embedding.weight", "0.up.weight"} <= roles.keys():
        raise CheckpointError(f"{origin} has no layers that Umbel knows.")
    vocab, width = roles["embedding.weight"].shape
    values = {
        "vocab_size": vocab,
        "context_length": context or _USUAL_CONTEXT,
        "d_model": width,
        "num_layers": sum(role.endswith(".up.weight") for role in roles),
        "num_heads": heads,
        "d_ff": roles["0.up.weight"].shape[0],
        "rope_theta": _setting(model, "rope_theta", "theta") or 10000,
        "eps": _setting(model, "eps") or 1e-5,
        "remove_rmsnorm": "0.attention_norm.weight" not in roles,
        "ffn_type": "swiglu" if "0.gate.weight" in roles else "silu",
    }
    config = parse_config(RunModel, values, origin)
    return SavedModel(origin, config, roles, lambda: text, config.conventions)


def _setting(model: object, *names: str) -> Any:
    """The outermost number with one of these names, on a module or in its config."""
    values = (
        holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
        for holder in _holders(model)
        for name in names
    )
    numbers: Iterator[Any] = (value for value in values if type(value) in (int, float))
    return next((number for number in numbers if number >= 0), None)


def _holders(model: object) -> Iterator[object]:
    for module in model.modules() if isinstance(model, torch.nn.Module) else [model]:
        yield from (getattr(module, name, None) for name in ("config", "cfg", "params", "args"))
        yield module
