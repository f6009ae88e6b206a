"""Tells from a checkpoint's contents what wrote it."""

from functools import partial
from pathlib import Path

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, read_config
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import read_fields, read_json
from umbel.checkpoints.naming import bare_tensors
from umbel.checkpoints.saved import Conventions, SavedModel
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError


def recognise(folder: Path, weights: Path, contents: Contents) -> SavedModel:
    """`folder` is the one that the user named, or else the one that holds `weights`."""
    has_config = (folder / CONFIG).is_file()
    is_hub_model = has_config and "model_type" in read_json(folder / CONFIG)
    if "model_args" in contents.fields or not is_hub_model:
        from umbel.checkpoints.training import open_training_run  # a hub model does not pay

        if saved := open_training_run(folder, weights, contents):
            return saved
    if not has_config:
        raise CheckpointError(
            f"Nothing says what model {weights} holds: it has no model_args that Umbel knows, and "
            f"{folder} has no {CONFIG}, run_config.json or model_config.json. Add the run's config."
        )
    config = read_config(folder)
    return SavedModel(
        weights,
        config,
        bare_tensors(config, contents.tensors, weights),
        partial(read_tokenizer, folder),
        token_ids=read_fields(folder / GENERATION_CONFIG, TokenIds),
        conventions=Conventions(any_length=config.any_length),
    )
