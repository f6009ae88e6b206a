"""Which weights of a folder are meant. A trainer leaves a folder for each step that it saved."""

import os
import re
from pathlib import Path

from umbel.checkpoints.families import CONFIG
from umbel.checkpoints.files import is_there, some
from umbel.checkpoints.tokenizer_files import TOKENIZERS
from umbel.checkpoints.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB_WEIGHTS,
    LITGPT_CONFIG,
    LITGPT_LORA,
    LITGPT_WEIGHTS,
    weights_in,
)
from umbel.errors import CheckpointError, warn

_STEP = re.compile(r"(?:checkpoint|step)-(\d+)|final")  # transformers' name, and litgpt's two
_WEIGHTS = (*HUB_WEIGHTS, *ADAPTER_WEIGHTS, LITGPT_WEIGHTS, LITGPT_LORA)
_CONFIGS = CONFIG, ADAPTER_CONFIG, LITGPT_CONFIG


def choose_weights(path: Path, checkpoint: str | None) -> tuple[Path, Path | None]:
    """The folder that describes the model, and its weights file."""
    if not path.is_dir():
        return path.parent, path
    if not checkpoint:
        way_out = "The checkpoint option chooses another."
        folder = path if weights_in(path) else newest_step(path, way_out)
        return folder, weights_in(folder)
    chosen = _find(path, checkpoint)
    if chosen.is_dir():
        weights = weights_in(chosen)
        return (chosen if _has(chosen, _CONFIGS) or not weights else path), weights
    comes_with_config = _STEP.fullmatch(chosen.parent.name) or chosen.name in ADAPTER_WEIGHTS
    return (chosen.parent if comes_with_config and _has(chosen.parent, _CONFIGS) else path), chosen


def newest_step(folder: Path, way_out: str) -> Path:
    """The folder itself, if it has weights of its own or no steps."""
    if _has(folder, _WEIGHTS) or not (steps := _steps_in(folder)):
        return folder
    warn(f"{folder} has no weights of its own, so its newest, {steps[0]}, is used. {way_out}")
    return folder / steps[0]


def tokenizer_folder(folder: Path) -> Path:
    """A trainer that was given no tokenizer saves none, and scripts put theirs above the steps."""
    above = folder.absolute().parent
    is_above = _STEP.fullmatch(folder.name) and _has(above, TOKENIZERS)
    return above if is_above and not _has(folder, TOKENIZERS) else folder


def _find(folder: Path, checkpoint: str) -> Path:
    # Path's own methods raise for an unknown user, and for a name that is too long.
    for path in folder / checkpoint, Path(os.path.expanduser(checkpoint)):  # noqa: PTH111
        if os.path.lexists(path):
            return path
    steps = _steps_in(folder)
    advice = f"Choose one of {some(steps, 5)}" if steps else "Check the checkpoint's name"
    raise CheckpointError(f"{checkpoint} is missing from {folder}. {advice}.")


def _steps_in(folder: Path) -> list[str]:
    """Newest first. One that is still being written may have no weights yet, and is left out."""
    steps = [match for path in folder.glob("*") if (match := _STEP.fullmatch(path.name))]
    steps.sort(key=lambda match: float(match[1] or "inf"), reverse=True)
    return [match[0] for match in steps if _has(folder / match[0], _WEIGHTS)]


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any(is_there(folder / name) for name in names)
