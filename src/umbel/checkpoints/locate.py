"""From what the user typed to files on disk, downloaded if need be."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, read_config
from umbel.checkpoints.hub_tags import DEFAULT_TAG
from umbel.checkpoints.steps import newest_step
from umbel.checkpoints.tokenizer_files import COMPANIONS, TOKENIZERS, optional_files
from umbel.checkpoints.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HUB_WEIGHTS,
    SUFFIXES,
    shards_of,
)
from umbel.errors import CheckpointError, OptionError, warn

if TYPE_CHECKING:
    from umbel.checkpoints.hub import HubRepository
    from umbel.checkpoints.ollama import OllamaModel

_FILE_SUFFIXES = (*SUFFIXES, ".gguf", ".onnx", ".json", ".model", ".pkl", ".tiktoken")
_OLLAMA = "ollama:"
# As the hub's pages show a name for llama.cpp and for Ollama.
_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>.*))?"
)

_Fetch: TypeAlias = Callable[..., str]  # gets the first of the named files that there is


def local(source: str) -> Path | None:
    """None for a name on the hub or in Ollama's store."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises for an unknown user
    if source and os.path.exists(path):  # noqa: PTH110 - and for a name that is too long
        return path
    hub_name = _HUB_NAME.fullmatch(source)
    if source.startswith(_OLLAMA) or (hub_name and hub_name["name"] != source):
        return None
    is_a_file_name = source.endswith(_FILE_SUFFIXES)
    if is_a_file_name or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise CheckpointError(f"{source} does not exist. Check the path.")
    return None


def locate_model(
    source: str,
    revision: str | None,
    *,
    with_tokenizer: bool,
    check: Callable[[Path], object] = read_config,
) -> Path:
    """A file or a folder. It may hold an adapter in place of a model."""

    def gather(folder: Path, fetch: _Fetch) -> None:
        if (folder / CONFIG).is_file():
            check(folder)  # refuse a model that cannot run before fetching its weights
            weights = fetch(*HUB_WEIGHTS, *ADAPTER_WEIGHTS)
        else:  # then a pytorch_model.bin is no model, but something that a trainer left
            weights = fetch(*ADAPTER_WEIGHTS, *HUB_WEIGHTS)
        if weights in ADAPTER_WEIGHTS:
            fetch(ADAPTER_CONFIG)
            return
        fetch(CONFIG)
        if with_tokenizer:
            _gather_tokenizer(folder, fetch)
        for shard in shards_of(folder / weights):
            fetch(shard.name)

    def optional(folder: Path) -> list[str]:
        return [GENERATION_CONFIG, *(optional_files(folder) if with_tokenizer else ())]

    path = local(source)
    if path and revision:
        raise OptionError(f"revision={revision!r} is for hub models, but {source} is a local path.")
    if path:
        return path
    if source.startswith(_OLLAMA):
        if revision:
            raise OptionError(f"revision={revision!r} is for hub models. Give {source} a tag.")
        model = _in_ollama(source)
        weights = model.weights()
        model.report_differences()
        return weights
    name, tag = _name_and_tag(source)
    if tag is not None:
        return _repository(name, revision).gguf(tag)
    return _snapshot(name, revision, [CONFIG, ADAPTER_CONFIG], optional, gather, or_gguf=True)


def locate_adapter(source: str) -> Path:
    def gather(_: Path, fetch: _Fetch) -> None:
        fetch(*ADAPTER_WEIGHTS)

    def optional(folder: Path) -> list[str]:
        return [GENERATION_CONFIG, *optional_files(folder)]

    if path := local(source):
        return newest_step(path, "Name another as the adapter to choose it.")
    return _snapshot(source, None, [ADAPTER_CONFIG], optional, gather)


def locate_tokenizer(source: str) -> Path:
    if path := local(source):
        return path
    if source.startswith(_OLLAMA):
        return _in_ollama(source).weights()
    name, tag = _name_and_tag(source)
    if tag is not None:
        return _repository(name, None).gguf(tag)
    return _snapshot(name, None, TOKENIZERS, optional_files, _gather_tokenizer)


def _name_and_tag(source: str) -> tuple[str, str | None]:
    if not (match := _HUB_NAME.fullmatch(source)):
        if ":" in source:
            raise CheckpointError(
                f"{source} is not a folder or a file. A GGUF model is named as "
                f"owner/repo:{DEFAULT_TAG}, or in Ollama's store as {_OLLAMA}{source}."
            )
        return source, None
    return match["name"], DEFAULT_TAG if match["tag"] == "latest" else match["tag"]


def _in_ollama(source: str) -> "OllamaModel":
    from umbel.checkpoints.ollama import OllamaModel

    return OllamaModel(source.removeprefix(_OLLAMA))


def _repository(name: str, revision: str | None) -> "HubRepository":
    from umbel.checkpoints.hub import HubRepository  # a local model does not pay for the import

    return HubRepository(name, revision)


def _gather_tokenizer(_: Path, fetch: _Fetch) -> None:
    for name in COMPANIONS.get(fetch(*TOKENIZERS), ()):
        fetch(name)


def _snapshot(
    name: str,
    revision: str | None,
    marks: Sequence[str],
    optional: Callable[[Path], Sequence[str]],
    gather: Callable[[Path, _Fetch], None],
    *,
    or_gguf: bool = False,
) -> Path:
    """A folder with one of `marks`, the files that `gather` fetches, and the optional ones."""
    repository = _repository(name, revision)
    if or_gguf and repository.is_known_as_gguf():
        return _usual_gguf(repository, name)
    folder = next(filter(None, map(repository.cached_snapshot, marks)), None)
    lack = _lack(name, folder, gather) if folder else f"{name} is not a folder here or in the cache"
    if folder and not lack:
        try:
            repository.fetch_optional(folder, optional(folder))  # another tool may leave them out
        except CheckpointError as error:
            warn(
                "The model loads without files that may set its end tokens, special tokens or "
                f"chat template. {error}"
            )
        return folder
    if or_gguf and repository.has_only_gguf(lack):
        return _usual_gguf(repository, name)
    folder = repository.latest_snapshot(marks, lack)
    gather(folder, partial(repository.fetch, folder))
    repository.fetch_optional(folder, optional(folder))
    return folder


def _usual_gguf(repository: "HubRepository", name: str) -> Path:
    path = repository.gguf(DEFAULT_TAG)
    warn(f"{name} has only GGUF files, so {path.name} is used. {name}:TAG chooses one.")
    return path


def _lack(name: str, folder: Path, gather: Callable[[Path, _Fetch], None]) -> str:
    """Empty if the folder has all that `gather` asks for."""
    try:
        gather(folder, partial(_cached, folder))
    except _NotCachedError as error:
        return f"The cache has no {error} for {name}"
    return ""


class _NotCachedError(Exception):
    pass


def _cached(folder: Path, *choices: str) -> str:
    for name in choices:
        if (folder / name).is_file():
            return name
    raise _NotCachedError(" or ".join(choices))
