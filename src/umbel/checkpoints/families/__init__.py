"""Model families: each maps its config and its tensor names onto `Architecture`."""

from pathlib import Path

from umbel.checkpoints.families.base import Family
from umbel.checkpoints.families.gpt2 import Gpt2
from umbel.checkpoints.families.llama import Llama
from umbel.checkpoints.files import read_fields, read_json
from umbel.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

FAMILIES: dict[str, type[Family]] = {"gpt2": Gpt2, "llama": Llama}  # by model_type


def read_config(folder: Path) -> Family:
    model_type = read_json(folder / CONFIG).get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"The architecture {model_type!r} (model_type in {folder / CONFIG}) is not supported. "
            f"Use a model of these families: {', '.join(FAMILIES)}."
        )
    return read_fields(folder / CONFIG, FAMILIES[model_type])
