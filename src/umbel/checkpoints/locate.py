"""From what the user typed to files on disk, downloaded if need be."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, read_config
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

_FILE_SUFFIXES = (*SUFFIXES, ".gguf", ".onnx", ".json", ".model", ".pkl", ".tiktoken")

_Fetch: TypeAlias = Callable[..., str]  # gets the first of the named files that there is


def local(source: str) -> Path | None:
    """None for a hub name."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises for an unknown user
    if source and os.path.exists(path):  # noqa: PTH110 - and for a name that is too long
        return path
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
    return path or _snapshot(source, revision, [CONFIG, ADAPTER_CONFIG], optional, gather)


def locate_adapter(source: str) -> Path:
    def gather(_: Path, fetch: _Fetch) -> None:
        fetch(*ADAPTER_WEIGHTS)

    def optional(folder: Path) -> list[str]:
        return [GENERATION_CONFIG, *optional_files(folder)]

    if path := local(source):
        return newest_step(path, "Name another as the adapter to choose it.")
    return _snapshot(source, None, [ADAPTER_CONFIG], optional, gather)


def locate_tokenizer(source: str) -> Path:
    return local(source) or _snapshot(source, None, TOKENIZERS, optional_files, _gather_tokenizer)


def _gather_tokenizer(_: Path, fetch: _Fetch) -> None:
    for name in COMPANIONS.get(fetch(*TOKENIZERS), ()):
        fetch(name)


def _snapshot(
    name: str,
    revision: str | None,
    marks: Sequence[str],
    optional: Callable[[Path], Sequence[str]],
    gather: Callable[[Path, _Fetch], None],
) -> Path:
    """A folder with one of `marks`, the files that `gather` fetches, and the optional ones."""
    from umbel.checkpoints.hub import HubRepository  # a local model does not pay for the import

    repository = HubRepository(name, revision)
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
    folder = repository.latest_snapshot(marks, lack)
    gather(folder, partial(repository.fetch, folder))
    repository.fetch_optional(folder, optional(folder))
    return folder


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
