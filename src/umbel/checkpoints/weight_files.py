"""Which files of a folder hold the weights, and what is in them, whatever their format."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from umbel.checkpoints.files import Fields, read_bytes, read_fields, some
from umbel.checkpoints.safetensors_files import read_safetensors
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor

HUB_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LITGPT_CONFIG, LITGPT_WEIGHTS = "model_config.yaml", "lit_model.pth"
LITGPT_LORA = f"{LITGPT_WEIGHTS}.lora"
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
GGUF_MAGIC = b"GGUF"
GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")  # in the name of a part of a split file
_TRAINING_WEIGHTS = (
    "latest.pt",
    "ckpt.pt",
    "checkpoint.pt",
    "model.pt",
    LITGPT_WEIGHTS,
    LITGPT_LORA,
)
_TRAINER_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")
_NOT_WEIGHTS = (".", "adapter_model", "tok", "value_head", *_TRAINER_STATE)
# Beside a model lie its tower for images, its draft heads and statistics for quantising.
NOT_A_GGUF_MODEL = re.compile(
    r"^(\.|mtp-|eagle3-|dflash-|dspark-)|mmproj|(^|[-._])imatrix(_\w+)?\.gguf$", re.IGNORECASE
)
# TRL's critic, which is trained beside the model and takes no part in writing text.
_VALUE_HEAD = ("v_head.", "base_model.model.v_head.")


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    fields: dict[str, Any]  # what a training script saved beside them


class _Index(Fields):
    weight_map: dict[str, str]


def weights_in(folder: Path) -> Path | None:
    """The file with the whole model's weights, or the index of its shards."""
    for name in *HUB_WEIGHTS, *_TRAINING_WEIGHTS, *(f"checkpoints/{n}" for n in _TRAINING_WEIGHTS):
        if (folder / name).is_file():
            return folder / name
    files = [path for path in sorted(folder.glob("*")) if not path.name.startswith(_NOT_WEIGHTS)]
    found = [path for path in files if path.suffix == ".safetensors"]
    found = found or [path for path in files if path.suffix in SUFFIXES]
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} has several weights files ({some([path.name for path in found])}) and no "
            "index. Choose one with the checkpoint option, or restore the index of the shards."
        )
    return next(iter(found), None)


def gguf_in(folder: Path) -> Path | None:
    """The folder's one GGUF model, or the first of its parts."""
    models: dict[str, Path] = {}
    for path in sorted(folder.glob("*.gguf")):
        if not NOT_A_GGUF_MODEL.search(path.name):
            models.setdefault(GGUF_PART.sub("", path.name), path)
    if len(models) > 1:
        names = some([path.name for path in models.values()], 8)
        raise CheckpointError(
            f"{folder} has several GGUF models ({names}). Choose one with the checkpoint option."
        )
    return next(iter(models.values()), None)


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    return read_bytes(path, 32).startswith(GGUF_MAGIC) or path.suffix == ".gguf"


def shards_of(path: Path) -> list[Path]:
    """The files that an index names. They may not all be there."""
    if not path.name.endswith(".index.json"):
        return [path]
    names = sorted(set(read_fields(path, _Index).weight_map.values()))
    for name in names:
        if Path(name).name != name:
            raise CheckpointError(f"{path} names {name}, which is outside its folder.")
    return [path.parent / name for name in names]


def read_weights(path: Path) -> Contents:
    """The tensors' values are not read yet."""
    whole = Contents({}, {})
    for shard in shards_of(path):
        tensors, fields = _read_file(shard)
        for name in tensors.keys() & whole.tensors.keys():
            raise CheckpointError(f"{name} is in {shard} and in another shard. Remove one.")
        whole.tensors.update({n: t for n, t in tensors.items() if not n.startswith(_VALUE_HEAD)})
        whole.fields.update(fields)
    return whole


def _read_file(path: Path) -> Contents:
    start = read_bytes(path, 32)
    is_safetensors = start[8:9] == b"{"  # first, since its header's length can look like a magic
    if not is_safetensors and start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
        from umbel.checkpoints.torch_files import read_torch_file

        return Contents(*read_torch_file(path))
    if is_safetensors or path.suffix == ".safetensors":
        return Contents(read_safetensors(path), {})
    if start.startswith(GGUF_MAGIC):
        raise CheckpointError(
            f"{path} is a GGUF file, which Umbel reads only as a whole model. "
            "Give an adapter as PEFT saved it."
        )
    raise CheckpointError(
        f"{path} is neither a safetensors file nor one that torch.save wrote, nor GGUF. "
        "Give the model's folder, or its weights file."
    )
