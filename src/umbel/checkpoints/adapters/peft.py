"""LoRA adapters as PEFT saves them."""

import math
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from umbel.checkpoints.adapters.merging import Adapter, LowRank, floats
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.files import Fields, is_there, parse_fields, read_json
from umbel.checkpoints.locate import ADAPTER_CONFIG
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.tokenizer_files import TOKENIZER, read_tokenizer
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, read_weights
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, Weights

_KEY = re.compile(
    r"(.*)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)"
)
_WHOLE = "the whole"  # the part that replaces a weight

# These choose what to train and how to start, and the saved tensors show the result.
_HARMLESS = {
    *("auto_mapping", "bias", "corda_config", "ensure_weight_tying", "eva_config"),
    *("exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern"),
    *("layers_to_transform", "lora_bias", "lora_dropout", "megatron_core", "modules_to_save"),
    *("peft_version", "qalora_group_size", "runtime_config", "target_modules"),
}


def _ending(pattern: str) -> re.Pattern[str]:
    """Matches the names of the modules that end in it."""
    return re.compile(rf"(.*\.)?({pattern})$")


class _Config(Fields):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Size = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: Any = True

    @field_validator("init_lora_weights")
    @classmethod
    def _base_is_unchanged(cls, value: Any) -> Any:
        if value not in (True, False, None, "gaussian", "eva", "orthogonal"):
            raise ValueError("that changes the base model too; have PEFT convert it to plain LoRA")
        return value

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _compiles(cls, by_pattern: dict[str, Any] | None) -> dict[str, Any] | None:
        for pattern in by_pattern or ():
            try:
                _ending(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"a key is not a valid regular expression ({error})") from None
        return by_pattern

    @model_validator(mode="after")
    def _nothing_unknown_is_on(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS:
                raise ValueError(f"{name} is not supported; merge it with PEFT, and load that")
        return self

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def setting(by_pattern: dict[str, Any] | None, default: float) -> Any:
            items = (by_pattern or {}).items()
            return next((v for p, v in items if _ending(p).match(module)), default)

        rank = setting(self.rank_pattern, self.r)
        alpha = setting(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _read_config(folder: Path) -> _Config:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved, or a LoRA file."
        )
    return parse_fields(read_json(path), _Config, path)


def base_of(folder: Path) -> tuple[str, str | None]:
    config = _read_config(folder)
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
    config, family = _read_config(folder), model.config
    saved = (folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file())
    path = file or next(saved, folder / ADAPTER_WEIGHTS[0])
    stored = read_weights(path).tensors
    adapter, modules = _read_parts(path, stored, family)
    tensors = dict(model.tensors)
    embedding, head = family.place_of("embedding").name, family.place_of("head").name
    if family.architecture().tied and (tied := tensors.get(embedding) or tensors.get(head)):
        # In training, a change to one of the two left the other as it was.
        tensors = {embedding: tied, head: tied} | tensors
    adapter.check_targets(tensors)
    places = map(family.place_of, family.architecture().parameters)
    transposed = {place.name for place in places if place.transposed}
    for name, parts in adapter.parts.items():
        if _WHOLE in parts:
            tensors[name] = replace(parts[_WHOLE], dtype=tensors[name].dtype)
        if parts.keys() - {_WHOLE}:
            rank, scale = config.rank_and_scale(modules[name])
            if name.endswith(".bias"):
                tensors[name] = _with_bias(adapter, name, tensors[name], scale)
                continue
            change = _low_rank(adapter, name, rank, scale, config.use_dora)
            is_transposed = name in transposed or "lora_embedding_A" in parts
            tensors[name] = adapter.merged(name, tensors[name], change, transposed=is_transposed)
    if _WHOLE in adapter.parts.get(embedding, {}) and tensors[embedding].shape:
        family = family.model_copy(update={"vocab_size": tensors[embedding].shape[0]})  # new tokens
    model = replace(model, config=family, tensors=tensors, stored=(*model.stored, (config, stored)))
    if is_there(folder / TOKENIZER):
        return replace(model, find_tokenizer=partial(read_tokenizer, folder))
    return model


def _read_parts(path: Path, saved: Weights, family: Family) -> tuple[Adapter, dict[str, str]]:
    """Also gives, for each weight, PEFT's name for its module."""
    adapter, modules = Adapter(path), {}
    for given, tensor in saved.items():
        key = bare_name(given, "base_model.model.")
        # A saved module can come with its frozen original, and under two names.
        alias = re.sub(r"\.modules_to_save(\.default)?\.", ".", given)
        if ".original_module." in key or (alias != given and alias in saved):
            continue
        if match := _KEY.fullmatch(key):
            name, part = f"{match[1]}.{'bias' if key.endswith('.bias') else 'weight'}", match[2]
        else:
            name, part = re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", key), _WHOLE
        target = bare_name(name, family.prefix)
        if target in family.copies and family.architecture().encoder:
            raise CheckpointError(
                f"The adapter {path} changes {target} on its own, but in Umbel the encoder and "
                "the decoder share one embedding. Train it without that module."
            )
        target = family.copies.get(target, target)
        if part != _WHOLE:
            modules[target] = name.rpartition(".")[0]
        adapter.add(target, part.removesuffix(".weight"), tensor)
    return adapter, modules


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
