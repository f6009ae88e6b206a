"""From a source and the load options to a saved model, with its adapter merged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from umbel.checkpoints.fallback import check_before_download, choose_config
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import is_there, read_fields, read_json
from umbel.checkpoints.locate import local, locate_adapter, locate_model
from umbel.checkpoints.sampling_defaults import of_generation_config
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.steps import choose_weights, tokenizer_folder
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.checkpoints.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB_WEIGHTS,
    LITGPT_LORA,
    LITGPT_WEIGHTS,
    Contents,
    gguf_in,
    is_gguf,
    read_weights,
)
from umbel.errors import CheckpointError, OptionError, warn
from umbel.options import LoadOptions

_CODES = ".qweight", "_blocks"  # these show quantised weights, if a config does not


def open_saved_model(source: str, options: LoadOptions) -> SavedModel:
    if options.checkpoint and not ((path := local(source)) and path.is_dir()):
        raise OptionError(
            f"checkpoint={options.checkpoint!r} needs a folder, but {source} is not one."
        )
    adapter = locate_adapter(options.adapter) if options.adapter else None
    check = partial(check_before_download, source, options)
    path = locate_model(source, options.revision, with_tokenizer=not options.tokenizer, check=check)
    folder, weights = choose_weights(path, options.checkpoint)
    has_adapter = is_there(folder / ADAPTER_CONFIG)
    if has_adapter and (weights is None or _is_no_model(weights, folder)):
        return _on_its_base(folder, options)
    if (weights := weights or gguf_in(folder)) is None:
        raise CheckpointError(
            f"{folder} has no weights, such as model.safetensors or latest.pt. "
            "Give the folder of a saved model, or its weights file."
        )
    if is_gguf(weights):
        from umbel.checkpoints.gguf.model import open_gguf

        model = open_gguf(weights, options)
    else:
        contents = read_weights(weights)
        if has_adapter and not contents.tensors:  # a value head alone
            return _on_its_base(folder, options)
        if "lora_args" in contents.fields or weights.name == LITGPT_LORA:
            return _on_its_base(weights, options)
        model = recognise(folder, weights, contents, options)
        model = replace(model, stored=model.stored or ((model.config, contents.tensors),))
    if has_adapter and adapter is None:
        warn(f"{folder} has a whole model and an adapter. To add that, name it as the adapter.")
    model = replace(model, folder=folder, adapter=adapter)
    if adapter and not isinstance(model.config, FallbackConfig):
        from umbel.checkpoints.adapters import adapted  # only an adapter pays for the import

        model = adapted(model, adapter)
    return model


def _is_no_model(weights: Path, folder: Path) -> bool:
    """Of a file beside an adapter. Trainers leave a pytorch_model.bin of their own there."""
    if weights.name in (*ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        return True
    return weights.name in HUB_WEIGHTS and not is_there(folder / CONFIG)


def _on_its_base(adapter: Path, options: LoadOptions) -> SavedModel:
    from umbel.checkpoints.adapters import base_of

    if options.adapter:
        raise OptionError(
            f"adapter={options.adapter!r} needs a whole model, but {adapter} is an adapter too."
        )
    base, revision = base_of(adapter)
    changes = {"adapter": str(adapter.absolute()), "revision": revision, "checkpoint": None}
    try:
        return open_saved_model(base, options.model_copy(update=changes))
    except OptionError:
        raise CheckpointError(
            f"{adapter} is an adapter, and so is its base, {base}. Give a whole model, and this "
            "as its adapter."
        ) from None


def recognise(folder: Path, weights: Path, contents: Contents, options: LoadOptions) -> SavedModel:
    """`folder` is the one that the user named, or else the one that holds `weights`."""
    if weights.name == LITGPT_WEIGHTS:
        from umbel.checkpoints.training.litgpt import open_litgpt

        return open_litgpt(weights, contents.tensors)
    has_config = is_there(folder / CONFIG)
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
    config = choose_config(folder, options)
    tokenizer = partial(read_tokenizer, tokenizer_folder(folder))
    ids = read_fields(folder / GENERATION_CONFIG, TokenIds)
    tensors = stored = contents.tensors
    if config.quantization_config or any(name.endswith(_CODES) for name in tensors):
        from umbel.checkpoints.quantisation.matrices import assembled  # only such a model pays

        tensors, stored = assembled(config, tensors, folder, weights)
    return saved_model(
        weights,
        config,
        tensors,
        tokenizer,
        token_ids=ids,
        sampling_defaults=of_generation_config(ids.raw),
        stored=((config, stored),),
    )
