"""litgpt's lit_model.pth.lora, with the hyperparameters.yaml beside it."""

from dataclasses import replace
from pathlib import Path

from umbel.checkpoints.adapters.merging import Adapter, LowRank
from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.files import Fields, is_there, parse_fields
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.stacking import joined
from umbel.checkpoints.training.base import files_near
from umbel.checkpoints.training.litgpt import lit_name, lit_tensors, open_litgpt, split_qkv
from umbel.checkpoints.training.litgpt_config import read_lit_config, read_yaml
from umbel.checkpoints.weight_files import LITGPT_CONFIG, LITGPT_WEIGHTS, read_weights
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor


class _Settings(Fields, extra="allow"):
    lora_r: Size = 8
    lora_alpha: float = 16
    lora_query: bool = True
    lora_key: bool = False
    lora_value: bool = True


def _read_settings(lora: Path) -> _Settings:
    path = lora.with_name("hyperparameters.yaml")
    return parse_fields(read_yaml(path), _Settings, path)


def base_of(path: Path) -> str:
    given = (_read_settings(path).model_extra or {}).get("checkpoint_dir")
    # litgpt looks under checkpoints/ for what it downloaded.
    for relative in f"{given}/{LITGPT_WEIGHTS}", f"checkpoints/{given}/{LITGPT_WEIGHTS}":
        for base in files_near(path.parent, relative):
            return str(base.absolute())
    raise CheckpointError(
        f"{path} is an adapter, and its checkpoint_dir, {given}, is not here. Give the model that "
        "it was trained on, and this as its adapter."
    )


def adapted(model: SavedModel, path: Path) -> SavedModel:
    settings, adapter, stored = _read_settings(path), Adapter(path), read_weights(path).tensors
    if model.origin.suffix != ".pth" or not is_there(model.origin.with_name(LITGPT_CONFIG)):
        raise adapter.misfit(f"it is litgpt's, and {model.origin} is not a {LITGPT_WEIGHTS}")
    config = read_lit_config(model.origin.parent)
    tensors = lit_tensors(config, model.stored[0][1], model.origin)
    for key, tensor in stored.items():
        module, _, part = lit_name(key).rpartition(".")
        if part not in ("lora_A", "lora_B"):
            raise adapter.misfit(f"{key} is no part of a LoRA layer")
        adapter.add(f"{module}.weight", part, tensor)
    adapter.check_targets(tensors)
    for name in adapter.parts:
        if name.endswith(".qkv.weight"):
            trained = settings.lora_query, settings.lora_key, settings.lora_value
            parts = list(zip(split_qkv(config, tensors[name]), trained, strict=True))
        else:
            parts = [(tensors[name], True)]
        tensors[name] = joined(_merged(adapter, name, parts, settings))
    merged = open_litgpt(model.origin, tensors).tensors
    return replace(model, tensors=merged, stored=(*model.stored, (settings, stored)))


def _merged(
    adapter: Adapter, name: str, parts: list[tuple[Tensor, bool]], settings: _Settings
) -> list[Tensor]:
    """Each part that was trained has its own rows of A and of B."""
    a, b, rank = adapter.need(name, "lora_A"), adapter.need(name, "lora_B"), settings.lora_r
    sizes = [part.shape[0] for part, is_trained in parts if is_trained]
    if a.shape[:1] != (rank * len(sizes),) or b.shape != (sum(sizes), rank):
        raise adapter.misfit(f"its hyperparameters do not give {name} {b.shape} x {a.shape}")
    merged, done = [], 0
    for part, is_trained in parts:
        if is_trained:
            own = a.rows(done * rank, rank), b.rows(sum(sizes[:done]), sizes[done])
            change = LowRank(*own, settings.lora_alpha / rank)
            part, done = adapter.merged(name, part, change, transposed=False), done + 1
        merged.append(part)
    return merged
