"""A trainer's output folder, which has a folder for each step that it saved."""

import re
from pathlib import Path

from umbel.checkpoints.files import is_there
from umbel.checkpoints.tokenizer_files import TOKENIZERS
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, HUB_WEIGHTS, LITGPT_LORA, LITGPT_WEIGHTS
from umbel.errors import warn

_STEP = re.compile(r"(?:checkpoint|step)-(\d+)|final")  # transformers' name, and litgpt's two
_WEIGHTS = (*HUB_WEIGHTS, *ADAPTER_WEIGHTS, LITGPT_WEIGHTS, LITGPT_LORA)


def steps_in(folder: Path) -> list[Path]:
    """Newest first. One that is still being written may have no weights yet, and is left out."""
    steps = [match for path in folder.glob("*") if (match := _STEP.fullmatch(path.name))]
    steps.sort(key=lambda match: float(match[1] or "inf"), reverse=True)
    return [folder / match[0] for match in steps if _has(folder / match[0], _WEIGHTS)]


def newest_step(folder: Path, way_out: str) -> Path:
    """The folder itself, if it has weights of its own or no steps."""
    if _has(folder, _WEIGHTS) or not (steps := steps_in(folder)):
        return folder
    warn(f"{folder} has no weights of its own, so its newest, {steps[0].name}, is used. {way_out}")
    return steps[0]


def tokenizer_folder(folder: Path) -> Path:
    """A trainer that was given no tokenizer saves none, and scripts put theirs above the steps."""
    above = folder.absolute().parent
    is_above = _STEP.fullmatch(folder.name) and _has(above, TOKENIZERS)
    return above if is_above and not _has(folder, TOKENIZERS) else folder


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any(is_there(folder / name) for name in names)
