"""LoRA adapters as PEFT saves them."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from umbel.checkpoints.adapters.experts import ExpertTensors, parameter_of
from umbel.checkpoints.adapters.merging import Adapter, LowRank, floats
from umbel.checkpoints.adapters.peft_config import PeftConfig, read_peft_config
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.files import is_there
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.tokenizer_files import TOKENIZER, read_tokenizer
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, read_weights
from umbel.errors import CheckpointError, warn
from umbel.model.weights import Tensor, Weights

_KEY = re.compile(
    r"(.*?)((?:\.base_layer)*)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
)
_WRAPPER = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")
_WHOLE = "the whole"  # the part that replaces a weight
_TOKENS = "token_adapter.trainable_tokens_delta"  # and the part that replaces some of its rows


def base_of(folder: Path) -> tuple[str, str | None]:
    config = read_peft_config(folder)
    name = config.base_model_name_or_path or ""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    # A path is relative to wherever training ran.
    paths = [root / name for root in (Path.cwd(), *folder.absolute().parents)]
    if not is_hub_name:  # a neighbour that is named after a hub model may be a fine-tune of it
        paths.append(folder.absolute().parent / PureWindowsPath(name).name)
    for path in paths:
        if name and os.path.isfile(path / "config.json"):  # noqa: PTH113 - Path's own can raise
            return str(path), None
    if not is_hub_name:
        raise CheckpointError(
            f"{folder} is an adapter, and its base_model_name_or_path, {name!r}, is not here. "
            "Give the model that it was trained on, and this as its adapter."
        )
    return name, config.revision


def adapted(model: SavedModel, folder: Path, file: Path | None) -> SavedModel:
    config, family = read_peft_config(folder), model.config
    saved = (folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file())
    path = file or next(saved, folder / ADAPTER_WEIGHTS[0])
    stored, tensors = read_weights(path).tensors, dict(model.tensors)
    adapter, modules = _read_parts(path, stored, family, config, tensors)
    embedding, head = family.place_of("embedding").name, family.place_of("head").name
    is_tied = family.architecture().tied
    if is_tied and (tied := tensors.get(embedding) or tensors.get(head)):
        # In training, a change to one of the two left the other as it was.
        tensors = {embedding: tied, head: tied} | tensors
    experts = ExpertTensors(adapter, config, tensors)
    adapter.check_targets(tensors.keys() | experts.names)
    if family.architecture().encoder and embedding in adapter.parts:
        _drop_unused(adapter, embedding, config, tensors[embedding], is_tied=is_tied)
    if is_tied and (rows := adapter.parts.get(embedding, {}).get(_TOKENS)):
        adapter.parts.setdefault(head, {}).setdefault(_TOKENS, rows)  # these alone reach both
    places = map(family.place_of, family.architecture().parameters)
    transposed = {place.name for place in places if place.transposed}
    for name, parts in adapter.parts.items():
        tensor = tensors.get(name) or experts.get(name)
        if _WHOLE in parts:
            tensor = replace(parts[_WHOLE], dtype=tensor.dtype)
        if _TOKENS in parts:
            own = config.tokens_of(modules.get(name, name))
            tokens = own or config.tokens_of(modules.get(embedding, name)) or []
            tensor = adapter.with_rows(name, tensor, tokens, parts[_TOKENS])
        if parts.keys() - {_WHOLE, _TOKENS}:
            rank, scale = config.rank_and_scale(modules[name])
            if name.endswith(".bias"):
                tensor = _with_bias(adapter, name, tensor, scale)
            elif len(tensor.shape) == 3 and config.targets(modules[name]):
                tensor = experts.merged(name, tensor, rank, scale)
            else:
                change = _low_rank(adapter, name, rank, scale, config.use_dora)
                is_transposed = name in transposed or "lora_embedding_A" in parts
                tensor = adapter.merged(name, tensor, change, transposed=is_transposed)
        if name in tensors:
            tensors[name] = tensor
        else:
            experts.put(name, tensor)
    if _WHOLE in adapter.parts.get(embedding, {}) and tensors[embedding].shape:
        family = family.model_copy(update={"vocab_size": tensors[embedding].shape[0]})  # new tokens
    model = replace(model, config=family, tensors=tensors, stored=(*model.stored, (config, stored)))
    if is_there((text := tokenizer_folder(folder)) / TOKENIZER):
        return replace(model, find_tokenizer=partial(read_tokenizer, text))
    return model


def _read_parts(
    path: Path, saved: Weights, family: Family, config: PeftConfig, tensors: Weights
) -> tuple[Adapter, dict[str, str]]:
    """Also gives, for each weight, the name by which PEFT's config knows it."""
    adapter, modules = Adapter(path), {}
    stored_as = ExpertTensors.renaming(tensors)
    for given, tensor in saved.items():
        key = bare_name(given, "base_model.model.")
        # A saved module can come with its frozen original, and under two names.
        alias = re.sub(r"\.modules_to_save(\.default)?\.", ".", given)
        if ".original_module." in key or (alias != given and alias in saved):
            continue
        if match := _KEY.fullmatch(key):
            leaf = parameter_of(match[1], match[2].count("."), config)
            name, part = f"{match[1]}.{'bias' if key.endswith('.bias') else leaf}", match[3]
        else:
            name, part = _WRAPPER.sub("", key), _WHOLE
        target = bare_name(name, family.prefix)
        if target in family.copies and family.architecture().encoder:
            raise CheckpointError(
                f"The adapter {path} changes {target} on its own, but in Umbel the encoder and "
                "the decoder share one embedding. Train it without that module."
            )
        target = stored_as(family.copies.get(target, target))
        if part != _WHOLE:
            modules[target] = name if config.targets(name) else name.rpartition(".")[0]
        adapter.add(target, part.removesuffix(".weight"), tensor)
    return adapter, modules


def _drop_unused(
    adapter: Adapter, name: str, config: PeftConfig, base: Tensor, *, is_tied: bool
) -> None:
    """The encoder and the decoder each run a module of their own on the shared embedding's
    weight. So what PEFT wraps around the shared module never runs, and never learns.
    """
    parts, module = adapter.parts[name], name.removesuffix(".weight")
    if _TOKENS in parts and not is_tied:
        raise CheckpointError(
            f"The adapter {adapter.origin} has trainable_token_indices for {module}, which PEFT "
            "ties to an untied head or not, by the version of transformers. Merge it with PEFT."
        )
    is_copy = config.saves(module) and parts.get(_WHOLE, base).shape == base.shape
    kept = (_TOKENS,) if is_copy else (_TOKENS, _WHOLE)
    adapter.parts[name] = {part: tensor for part, tensor in parts.items() if part in kept}
    if len(adapter.parts[name]) < len(parts):
        warn(
            f"The change that {adapter.origin} makes to {module} is left out. It has no effect in "
            "PEFT either, where the encoder and the decoder do not run that module."
        )


def _low_rank(adapter: Adapter, name: str, rank: int, scale: float, dora: bool) -> LowRank:
    kind = "lora_embedding" if "lora_embedding_A" in adapter.parts[name] else "lora"
    a, b = adapter.need(name, f"{kind}_A"), adapter.need(name, f"{kind}_B")
    if a.shape[:1] != (rank,):
        raise adapter.misfit(f"its config gives {name} the rank {rank}, unlike its shape {a.shape}")
    if not dora and "lora_magnitude_vector" in adapter.parts[name]:
        raise adapter.misfit(f"{name} has magnitudes, but use_dora is off")
    return LowRank(a, b, scale, adapter.need(name, "lora_magnitude_vector") if dora else None)


def _with_bias(adapter: Adapter, name: str, bias: Tensor, scale: float) -> Tensor:
    change = adapter.need(name, "lora_B.bias")
    if change.shape != bias.shape:
        raise adapter.misfit(f"{name} has the shape {bias.shape}, and its change {change.shape}")
    return bias.edited(lambda values, which: values + scale * floats(change)[which])
