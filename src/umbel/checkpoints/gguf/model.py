"""Opens a GGUF file as the model that it was made from."""

from functools import partial
from pathlib import Path

from umbel.checkpoints.families import hub_config
from umbel.checkpoints.gguf.configs import as_hub_config
from umbel.checkpoints.gguf.hparams import Hparams
from umbel.checkpoints.gguf.reader import GgufFile, read_gguf
from umbel.checkpoints.gguf.tensors import renamed, restored, with_heads_grouped
from umbel.checkpoints.gguf.tokenizer import read_tokenizer
from umbel.checkpoints.gguf.vocabulary import token_ids
from umbel.checkpoints.sampling_defaults import of_gguf
from umbel.checkpoints.saved import SavedModel
from umbel.errors import CheckpointError, OptionError
from umbel.options import LoadOptions

# By general.type, or by the architecture in files from before that key.
_NOT_MODELS = {
    "adapter": "a LoRA adapter. Give its base, and as the adapter the one that PEFT saved",
    "imatrix": "statistics for quantising. Give the model's own file",
    **dict.fromkeys(("mmproj", "clip"), "a model's tower for images or sound. Give its text model"),
}


def open_gguf(path: Path, options: LoadOptions) -> SavedModel:
    if options.backend == "transformers":
        raise OptionError(
            f"backend='transformers' cannot run {path}, which is a GGUF file. Leave it out, or "
            "give the model's safetensors."
        )
    path, metadata, tensors = _of_a_model(read_gguf(path))
    file = Hparams(metadata, tensors, path)
    values = as_hub_config(file)
    regroups = bool(options.adapter) and values.pop("tiled_value_heads", False)
    config = hub_config(values, path)
    model = config.architecture()
    stored = renamed(file, config, model)
    tensors = restored(file.name, config, model, stored)
    return SavedModel(
        path,
        config,
        with_heads_grouped(config, model, tensors) if regroups else tensors,
        partial(read_tokenizer, metadata, path),
        config.conventions,
        token_ids=token_ids(metadata, path),
        sampling_defaults=of_gguf(metadata),
        stored=((config, stored),),
    )


def _of_a_model(file: GgufFile) -> GgufFile:
    for key in "general.type", "general.architecture":
        if isinstance(kind := file.metadata.get(key), str) and kind in _NOT_MODELS:
            raise CheckpointError(f"{file.path} holds {_NOT_MODELS[kind]}.")
    return file
