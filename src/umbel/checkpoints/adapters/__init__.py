"""LoRA adapters, merged into the weights as those are read."""

from pathlib import Path

from umbel.checkpoints.adapters import lightgpt, litgpt, peft
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.weight_files import ADAPTER_CONFIG, LITGPT_LORA, read_weights
from umbel.errors import CheckpointError


def adapted(model: SavedModel, adapter: Path) -> SavedModel:
    """`adapter` is PEFT's folder, a file in it, LightGPT's file, or litgpt's file or folder."""
    if adapter.name == LITGPT_LORA:
        return litgpt.adapted(model, adapter)
    if (adapter / LITGPT_LORA).is_file():
        return litgpt.adapted(model, adapter / LITGPT_LORA)
    if adapter.is_dir() or adapter.name == ADAPTER_CONFIG:
        folder = adapter if adapter.is_dir() else adapter.parent
        return peft.adapted(model, folder, None)
    contents = read_weights(adapter)
    if "lora_args" in contents.fields:
        return lightgpt.adapted(model, adapter, contents)
    if not (adapter.parent / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{adapter} is not an adapter: it has no lora_args, and no {ADAPTER_CONFIG} beside it."
        )
    return peft.adapted(model, adapter.parent, adapter)


def base_of(adapter: Path) -> tuple[str, str | None]:
    """The source and the revision of the model that an adapter was trained on."""
    if adapter.name == LITGPT_LORA:
        return litgpt.base_of(adapter), None
    return peft.base_of(adapter) if adapter.is_dir() else (lightgpt.base_of(adapter), None)
