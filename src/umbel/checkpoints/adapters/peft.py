"""LoRA adapters as PEFT saves them."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from umbel.checkpoints.adapters.experts import with_experts_apart, with_fused_merged
from umbel.checkpoints.adapters.merging import LowRank, floats, with_ties_undone
from umbel.checkpoints.adapters.peft_adapter import TOKENS, WHOLE, PeftAdapter
from umbel.checkpoints.adapters.peft_config import PeftConfig, read_peft_config
from umbel.checkpoints.families.experts import is_of_experts
from umbel.checkpoints.files import is_there
from umbel.checkpoints.naming import rearranged
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.tokenizer_files import TOKENIZER, read_tokenizer
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, read_weights
from umbel.errors import CheckpointError, warn
from umbel.model.weights import Tensor, Weights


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


def read_adapter(folder: Path, file: Path | None) -> tuple[Path, PeftConfig, dict[str, Tensor]]:
    config = read_peft_config(folder)
    saved = (folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file())
    path = file or next(saved, folder / ADAPTER_WEIGHTS[0])
    return path, config, read_weights(path).tensors


def adapted(model: SavedModel, folder: Path, file: Path | None) -> SavedModel:
    path, config, stored = read_adapter(folder, file)
    family, tensors = model.config, with_ties_undone(model)
    adapter, embedding = (
        PeftAdapter(path, stored, config, family),
        family.place_of("embedding").name,
    )
    adapter.check_not_empty()
    if embedding in adapter.parts and embedding in tensors and family.architecture().encoder:
        _drop_unused(adapter, embedding, tensors[embedding])
    if (whole := adapter.parts.get(embedding, {}).get(WHOLE)) and whole.shape:
        family = family.model_copy(update={"vocab_size": whole.shape[0]})  # it may have new tokens
    if any(map(is_of_experts, adapter.parts)):
        stacked = with_fused_merged(adapter, rearranged(family, tensors, model.origin))
        tensors = rearranged(family, _merged(adapter, with_experts_apart(stacked)), path)
    else:
        tensors = _merged(adapter, tensors)
    model = replace(model, config=family, tensors=tensors, stored=(*model.stored, (config, stored)))
    if is_there((text := tokenizer_folder(folder)) / TOKENIZER):
        return replace(model, find_tokenizer=partial(read_tokenizer, text))
    return model


def _merged(adapter: PeftAdapter, base: Weights) -> dict[str, Tensor]:
    """Whole weights come first, then single tokens' rows, and then LoRA on top."""
    adapter.check_targets(base)
    tensors, family = dict(base), adapter.family
    for name, whole in adapter.take(WHOLE).items():
        tensors[name] = replace(whole, dtype=base[name].dtype)

    embedding, head = family.place_of("embedding").name, family.place_of("head").name
    new_rows = adapter.take(TOKENS)
    if embedding in new_rows and family.architecture().tied:  # these alone reach both of a pair
        new_rows.setdefault(head, new_rows[embedding])
    for name, rows in new_rows.items():
        tokens = adapter.tokens_of(name) or adapter.tokens_of(embedding) or []
        tensors[name] = adapter.with_rows(name, tensors[name], tokens, rows)

    places = map(family.place_of, family.architecture().parameters)
    transposed = {place.name for place in places if place.transposed}
    for name, parts in adapter.parts.items():
        if name.endswith(".bias"):
            tensors[name] = _with_bias(adapter, name, tensors[name])
        else:
            change = low_rank_of(adapter, name)
            is_transposed = name in transposed or "lora_embedding_A" in parts
            tensors[name] = adapter.merged(name, tensors[name], change, transposed=is_transposed)
    return tensors


def _drop_unused(adapter: PeftAdapter, name: str, base: Tensor) -> None:
    """An encoder and a decoder each run a module of their own on the shared embedding's weight.

    So what PEFT wraps around the shared module never runs, and never learns.
    """
    parts, module = adapter.parts.pop(name), name.removesuffix(".weight")
    if TOKENS in parts and not adapter.family.architecture().tied:
        raise CheckpointError(
            f"The adapter {adapter.origin} has trainable_token_indices for {module}, which PEFT "
            "ties to an untied head or not, by the version of transformers. Merge it with PEFT."
        )
    is_copy = adapter.config.saves(module) and parts.get(WHOLE, base).shape == base.shape
    used = parts.keys() & ({TOKENS} if is_copy else {TOKENS, WHOLE})
    for part in used:
        adapter.add(name, part, parts[part])
    if len(used) < len(parts):
        warn(
            f"The change that {adapter.origin} makes to {module} is left out. It has no effect in "
            "PEFT either, where the encoder and the decoder do not run that module."
        )


def low_rank_of(adapter: PeftAdapter, name: str) -> LowRank:
    kind = "lora_embedding" if "lora_embedding_A" in adapter.parts[name] else "lora"
    a, b = adapter.need(name, f"{kind}_A"), adapter.need(name, f"{kind}_B")
    (rank, scale), dora = adapter.rank_and_scale(name), adapter.config.use_dora
    if a.shape[:1] != (rank,):
        raise adapter.misfit(f"its config gives {name} the rank {rank}, unlike its shape {a.shape}")
    if not dora and "lora_magnitude_vector" in adapter.parts[name]:
        raise adapter.misfit(f"{name} has magnitudes, but use_dora is off")
    return LowRank(a, b, scale, adapter.need(name, "lora_magnitude_vector") if dora else None)


def _with_bias(adapter: PeftAdapter, name: str, bias: Tensor) -> Tensor:
    change, (_, scale) = adapter.need(name, "lora_B.bias"), adapter.rank_and_scale(name)
    if change.shape != bias.shape:
        raise adapter.misfit(f"{name} has the shape {bias.shape}, and its change {change.shape}")
    return bias.edited(lambda values, which: values + scale * floats(change)[which])
