"""From what the user typed to files on disk, downloaded if need be."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, read_config
from umbel.checkpoints.tokenizer_files import MERGES, OPTIONAL_FILES, TOKENIZERS, VOCABULARY
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, HUB_WEIGHTS, SUFFIXES, shards_of
from umbel.errors import CheckpointError, OptionError

ADAPTER_CONFIG = "adapter_config.json"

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


def locate_model(source: str, revision: str | None, *, with_tokenizer: bool) -> Path:
    """A file or a folder. It may hold an adapter in place of a model."""

    def gather(folder: Path, fetch: _Fetch) -> None:
        if (folder / CONFIG).is_file():
            read_config(folder)  # refuse an unsupported model before fetching its weights
        weights = fetch(*HUB_WEIGHTS, *ADAPTER_WEIGHTS)
        if weights in ADAPTER_WEIGHTS:
            fetch(ADAPTER_CONFIG)
            return
        fetch(CONFIG)
        if with_tokenizer:
            _gather_tokenizer(folder, fetch)
        for shard in shards_of(folder / weights):
            fetch(shard.name)

    path = local(source)
    if path and revision:
        raise OptionError(f"revision={revision!r} is for hub models, but {source} is a local path.")
    optional = [GENERATION_CONFIG, *(OPTIONAL_FILES if with_tokenizer else ())]
    return path or _snapshot(source, revision, [CONFIG, ADAPTER_CONFIG], optional, gather)


def locate_adapter(source: str) -> Path:
    def gather(_: Path, fetch: _Fetch) -> None:
        fetch(*ADAPTER_WEIGHTS)

    return local(source) or _snapshot(source, None, [ADAPTER_CONFIG], OPTIONAL_FILES, gather)


def locate_tokenizer(source: str) -> Path:
    return local(source) or _snapshot(source, None, TOKENIZERS, OPTIONAL_FILES, _gather_tokenizer)


def _gather_tokenizer(_: Path, fetch: _Fetch) -> None:
    if fetch(*TOKENIZERS) == VOCABULARY:
        fetch(MERGES)


def _snapshot(
    name: str,
    revision: str | None,
    marks: Sequence[str],
    optional: Sequence[str],
    gather: Callable[[Path, _Fetch], None],
) -> Path:
    """A folder with one of `marks`, the files that `gather` fetches, and the optional ones."""
    from umbel.checkpoints.hub import HubRepository  # a local model does not pay for the import

    repository = HubRepository(name, revision)
    if folder := next(filter(None, map(repository.cached_snapshot, marks)), None):
        with suppress(_NotCachedError):
            gather(folder, partial(_cached, folder))
            repository.fetch_optional(folder, optional)  # another tool may have left them out
            return folder
    folder = repository.latest_snapshot(*marks)
    repository.fetch_optional(folder, optional)
    gather(folder, partial(repository.fetch, folder))
    return folder


class _NotCachedError(Exception):
    pass


def _cached(folder: Path, *choices: str) -> str:
    for name in choices:
        if (folder / name).is_file():
            return name
    raise _NotCachedError
