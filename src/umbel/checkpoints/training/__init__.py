"""The checkpoints that training scripts write. A file for each script."""

from pathlib import Path

from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.training.lightgpt import open_lightgpt
from umbel.checkpoints.training.llama2c import open_llama2c
from umbel.checkpoints.training.nanogpt import open_nanogpt
from umbel.checkpoints.training.run_directory import open_run_directory
from umbel.checkpoints.weight_files import Contents

# By what their model_args call the width.
_SCRIPTS = {"n_embd": open_nanogpt, "dim": open_llama2c, "embedding_dimensions": open_lightgpt}


def open_training_run(folder: Path, weights: Path, contents: Contents) -> SavedModel | None:
    arguments = contents.fields.get("model_args")
    for width, open_it in _SCRIPTS.items():
        if isinstance(arguments, dict) and width in arguments:
            return open_it(weights, contents)
    return open_run_directory(folder, weights, contents)
