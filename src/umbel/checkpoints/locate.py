"""From what the user typed to files on disk, downloaded if need be."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, read_config
from umbel.checkpoints.safetensors_files import INDEX, SINGLE, weight_files
from umbel.checkpoints.tokenizer_files import OPTIONAL_FILES, TOKENIZER
from umbel.errors import CheckpointError, OptionError

if TYPE_CHECKING:
    from umbel.checkpoints.hub import HubRepository

_OTHER_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx")


class ModelFiles(NamedTuple):
    folder: Path  # has config.json
    weights: list[Path]
    tokenizer: Path


def locate(
    source: str, *, checkpoint: str | None, tokenizer: str | None, revision: str | None
) -> ModelFiles:
    tokenizer_file = _locate_tokenizer(tokenizer) if tokenizer else None
    path = _local(source)
    if path is None:
        if checkpoint:
            raise OptionError(f"checkpoint={checkpoint!r} needs a folder, but {source} is not one.")
        path = _fetch_model(_repository(source, revision), with_tokenizer=not tokenizer)
    elif revision:
        raise OptionError(f"revision={revision!r} is for hub models, but {source} is a local path.")
    folder = path if path.is_dir() else path.parent
    if checkpoint:
        if path != folder:
            raise OptionError(f"checkpoint={checkpoint!r} needs a folder, but {source} is a file.")
        path = folder / checkpoint if (folder / checkpoint).is_file() else Path(checkpoint)
    weights = _weights_in(folder) if path == folder else [path]
    if weights and weights[0].suffix in _OTHER_WEIGHTS:
        raise CheckpointError(
            f"{weights[0]}: Umbel cannot open {weights[0].suffix} files. "
            "Save the model with save_pretrained, which writes safetensors."
        )
    if weights and weights[0].suffix != ".safetensors":
        raise CheckpointError(f"{weights[0]} is not a .safetensors file. Give the model's folder.")
    if not (folder / CONFIG).is_file():
        raise CheckpointError(f"{folder} has no {CONFIG}. Give the folder of a saved model.")
    return ModelFiles(folder, weights, tokenizer_file or folder / TOKENIZER)


def _local(source: str) -> Path | None:
    """None for a hub name."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises for an unknown user
    if source and os.path.exists(path):  # noqa: PTH110 - and for a name that is too long
        return path
    is_a_file_name = source.endswith((*_OTHER_WEIGHTS, ".safetensors", ".json"))
    if is_a_file_name or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise CheckpointError(f"{source} does not exist. Check the path.")
    return None


def _weights_in(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file() or (folder / INDEX).is_file():
        return [folder / name for name in weight_files(folder)]
    found = sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} has several safetensors files and no {INDEX}. Restore the index, or "
            f"choose a file with the checkpoint option, such as {found[0].name}."
        )
    others = sorted(path for path in folder.glob("*") if path.suffix in _OTHER_WEIGHTS)
    return found or others[:1] or [folder / SINGLE]


def _locate_tokenizer(source: str) -> Path:
    path = _local(source)
    if path is None:
        path = _snapshot(_repository(source, None), TOKENIZER, [*OPTIONAL_FILES], lambda _: [])
    return path / TOKENIZER if path.is_dir() else path


def _repository(name: str, revision: str | None) -> "HubRepository":
    from umbel.checkpoints.hub import HubRepository  # a local model does not pay for the import

    return HubRepository(name, revision)


def _snapshot(
    repository: "HubRepository",
    first: str,
    optional: list[str],
    needed: Callable[[Path], list[str]],
) -> Path:
    """A folder with `first`, the files that are `needed` beside it, and the optional ones."""
    folder = repository.cached_snapshot(first)
    if folder and all((folder / name).is_file() for name in needed(folder)):
        repository.fetch_optional(folder, optional)  # another tool may have left them out
        return folder
    folder = repository.latest_snapshot(first)
    repository.fetch_optional(folder, optional + [INDEX] * (first == CONFIG))
    repository.fetch(folder, needed(folder))
    return folder


def _fetch_model(repository: "HubRepository", *, with_tokenizer: bool) -> Path:
    def needed(folder: Path) -> list[str]:
        read_config(folder)  # refuse an unsupported model before fetching its weights
        return [TOKENIZER] * with_tokenizer + weight_files(folder)

    optional = [GENERATION_CONFIG, *(OPTIONAL_FILES if with_tokenizer else ())]
    return _snapshot(repository, CONFIG, optional, needed)
