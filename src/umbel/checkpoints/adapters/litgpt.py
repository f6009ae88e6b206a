"""litgpt's lit_model.pth.lora, on its lit_model.pth or on the hub's model that it came from."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from umbel.checkpoints.adapters.merging import Adapter, product, with_ties_undone
from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.files import Fields
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.training.base import files_near
from umbel.checkpoints.training.litgpt import as_hub_tensors, warn_of_prompt_style
from umbel.checkpoints.training.litgpt_config import LitConfig, read_yaml
from umbel.checkpoints.weight_files import LITGPT_CONFIG, LITGPT_WEIGHTS, read_weights
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, joined

_SETTINGS = "hyperparameters.yaml"


class _Hyperparameters(Fields, extra="allow"):
    checkpoint_dir: str = ""
    lora_r: Size = 8
    lora_alpha: float = 16
    lora_query: bool = True
    lora_key: bool = False
    lora_value: bool = True


def base_of(path: Path) -> str:
    given = read_yaml(path.with_name(_SETTINGS), _Hyperparameters).checkpoint_dir
    for folder in given, f"checkpoints/{given}":  # litgpt downloads into checkpoints/
        for base in files_near(path.parent, f"{folder}/{LITGPT_WEIGHTS}"):
            return str(base.absolute())
    raise CheckpointError(
        f"{path} is an adapter, and its checkpoint_dir, {given!r}, is not here. Give the model "
        "that it was trained on, and this as its adapter."
    )


def adapted(model: SavedModel, path: Path) -> SavedModel:
    settings = read_yaml(path.with_name(_SETTINGS), _Hyperparameters)
    config = read_yaml(path.with_name(LITGPT_CONFIG), LitConfig)
    adapter, stored = Adapter(path), read_weights(path).tensors
    for key, tensor in stored.items():
        module, _, part = key.rpartition(".")
        if module.endswith(".attn.attn"):
            raise CheckpointError(
                f"{path} has LoRA on attn.attn, whose order of rows differs between old versions "
                "of litgpt. Run litgpt merge_lora with the version that trained it."
            )
        if part not in ("lora_A", "lora_B"):
            raise adapter.misfit(f"{key} is no part of a LoRA layer")
        adapter.add(f"{module}.weight", part, tensor)
    adapter.check_not_empty()
    changes = {name: _change(adapter, name, config, settings) for name in adapter.parts}
    tensors = with_ties_undone(model)
    tensors |= adapter.added(tensors, as_hub_tensors(config, changes, path))
    warn_of_prompt_style(path.parent)
    return replace(model, tensors=tensors, stored=(*model.stored, (settings, stored)))


def _change(adapter: Adapter, name: str, config: LitConfig, settings: _Hyperparameters) -> Tensor:
    """Of queries, keys and values, each that was trained has its own rows of A and of B."""
    a, b, rank = adapter.need(name, "lora_A"), adapter.need(name, "lora_B"), settings.lora_r
    roles = [(rows, True) for rows in b.shape[:1]]
    if name.endswith(".qkv.weight"):
        trained = settings.lora_query, settings.lora_key, settings.lora_value
        roles = list(zip(config.qkv, trained, strict=True))
    sizes = [rows for rows, is_trained in roles if is_trained]
    if a.shape[:-1] != (rank * len(sizes),) or b.shape != (sum(sizes), rank):
        raise adapter.misfit(f"{_SETTINGS} does not give {name} the shapes {b.shape} x {a.shape}")
    changes, done = [], 0
    for rows, is_trained in roles:
        if is_trained:
            own = b.rows(sum(sizes[:done]), rows), a.rows(done * rank, rank)
            changes.append(product(*own, settings.lora_alpha / rank))
            done += 1
        else:
            changes.append(_zeros(rows, a.shape[1]))
    return joined(changes)


def _zeros(rows: int, columns: int) -> Tensor:
    return Tensor((rows, columns), "float32", lambda a, b: np.zeros((b - a, columns), np.float32))
