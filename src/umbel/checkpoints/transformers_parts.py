"""The tokenizer and the adapter of a model that transformers runs."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.files import Fields, is_there, parse_fields, read_json, some
from umbel.checkpoints.naming import check_readable
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.tokenizer_files import TOKENIZER, TokenizerFiles, read_tokenizer
from umbel.checkpoints.tokenizer_objects import adopt
from umbel.checkpoints.transformers_models import calling_transformers
from umbel.checkpoints.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_weights
from umbel.errors import CheckpointError, OptionError
from umbel.extras import require


def with_parts(saved: SavedModel, config: FallbackConfig) -> SavedModel:
    """Nothing of the weights is read yet."""
    for name, tensor in saved.stored[0][1].items():
        if name.endswith("weight"):  # transformers would take integers for floats
            check_readable(name, tensor, saved.origin)
    conventions = saved.conventions._replace(any_length=not config.blueprint.context_length)
    saved = replace(saved, conventions=conventions)
    if not is_there((folder := tokenizer_folder(saved.folder)) / TOKENIZER):
        saved = replace(saved, find_tokenizer=partial(_tokenizer, folder, config))
    return _with_adapter(saved, config, saved.adapter) if saved.adapter else saved


def adapted_module(module: Any, adapter: Path, vocab_size: int) -> Any:
    """It stays unmerged, so it computes just what it did in training."""
    import peft

    folder = str(_folder_of(adapter))
    with calling_transformers(f"load the adapter {adapter}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT's advice is about training and merging
        config = peft.PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise CheckpointError(
                f"The adapter {adapter} adds tokens to the prompt, or starts within it, which is "
                "not supported. Use one that changes the weights, such as LoRA."
            )
        if vocab_size != module.config.get_text_config().vocab_size:
            module.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.PeftModel(module, config)
        report = model.load_adapter(folder, "default", torch_device="cpu")
    for problem, names in (
        ("lacks", report.missing_keys),
        ("has no place for", report.unexpected_keys),
    ):
        if names:
            raise CheckpointError(
                f"The adapter {adapter} does not fit the model: it {problem} {some(names)}. "
                "Give the model that it was trained on."
            )
    return model.eval()


def _tokenizer(folder: Path, config: FallbackConfig) -> TokenizerFiles:
    """With no tokenizer.json, only the tokenizer's class says what the other files mean."""
    hub_config = config.blueprint.hub_config
    with calling_transformers(f"read a tokenizer in {folder}; name one with the tokenizer option"):
        given = transformers.AutoTokenizer.from_pretrained(
            folder, config=hub_config, local_files_only=True, trust_remote_code=False
        )
        files = given.vocab_files_names.values()
        if files and not any(is_there(folder / name) for name in files):  # it makes an empty one
            raise FileNotFoundError(f"no {TOKENIZER}")
        return adopt(given, config.blueprint.vocab_size)._replace(origin=folder)


def _with_adapter(saved: SavedModel, config: FallbackConfig, adapter: Path) -> SavedModel:
    require("peft", f"adapter={str(adapter)!r}, on a model that transformers runs,", OptionError)
    folder = _folder_of(adapter)
    path = folder / ADAPTER_CONFIG
    weights = next((folder / name for name in ADAPTER_WEIGHTS if is_there(folder / name)), None)
    if not is_there(path) or not weights or adapter not in (folder, path, weights):
        raise CheckpointError(
            f"{adapter} is not an adapter as PEFT saves it. Give a folder with {ADAPTER_CONFIG} "
            f"and {ADAPTER_WEIGHTS[0]}."
        )
    tensors = read_weights(weights).tensors
    stored = *saved.stored, (parse_fields(read_json(path), Fields, path), tensors)
    for leaf in "weight", "base_layer.weight":  # an adapter with new tokens has the whole table
        table = tensors.get(f"base_model.model.{config.blueprint.embedding}.{leaf}")
        if table and table.shape:
            config._blueprint = config.blueprint._replace(vocab_size=table.shape[0])
    if is_there((text := tokenizer_folder(folder)) / TOKENIZER):
        saved = replace(saved, find_tokenizer=partial(read_tokenizer, text))
    return replace(saved, stored=stored)


def _folder_of(adapter: Path) -> Path:
    return adapter if adapter.is_dir() else adapter.parent
