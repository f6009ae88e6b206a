"""The hub's model families: each maps its config and its tensor names onto `Architecture`."""

from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from umbel.checkpoints.families.base import Family
from umbel.checkpoints.families.registry import FAMILIES
from umbel.checkpoints.families.wrappers import text_config
from umbel.checkpoints.files import parse_fields, read_json
from umbel.errors import CheckpointError, UnsupportedError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

SomeFamily = TypeVar("SomeFamily", bound=Family)


def read_config(folder: Path) -> Family:
    return hub_config(read_json(folder / CONFIG), folder / CONFIG)


def hub_config(values: dict[str, Any], origin: Path) -> Family:
    values = text_config(values)
    if values.get("is_causal") is False:  # transformers honours it in any family
        raise CheckpointError(
            f"{origin} turns is_causal off, so the model cannot write text a token at a time. "
            "Use a causal language model."
        )
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        message = (
            f"The architecture {model_type!r} (model_type in {origin}) is not supported. "
            f"Use a model of these families: {', '.join(FAMILIES)}."
        )
        if isinstance(model_type, str):
            raise UnsupportedError(message, reason=f"Umbel has no family {model_type!r}")
        raise CheckpointError(message)
    module, _, name = FAMILIES[model_type].partition(".")
    family: type[Family] = getattr(import_module(f"{__name__}.{module}"), name)
    return parse_config(family, values, origin)


def parse_config(family: type[SomeFamily], values: object, origin: Path) -> SomeFamily:
    config = parse_fields(values, family, origin)
    try:
        config.architecture()
    except (ValueError, ArithmeticError) as error:
        raise CheckpointError(f"Umbel cannot run {origin}: {error}.") from None
    return config
