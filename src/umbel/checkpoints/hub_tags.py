"""Which GGUF files of a hub repository a tag such as Q4_K_M stands for."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TypeAlias

from umbel.checkpoints.files import some
from umbel.checkpoints.weight_files import GGUF_PART, NOT_A_GGUF_MODEL
from umbel.errors import CheckpointError

DEFAULT_TAG = "Q4_K_M"  # llama.cpp's, and Ollama's
DYNAMIC = "UD-"  # Unsloth's mixtures. People leave it out where no plain file has the tag.

Models: TypeAlias = Mapping[str, list[str]]  # the files of each, by its name as one file

_TAG = re.compile(
    rf"(?<![A-Z0-9])(?:{DYNAMIC})?(?:[IT]?Q\d|B?FP?16|FP?32|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)


def models_among(files: Iterable[str]) -> Models:
    """A split one has the names of all its parts, even those that are not among `files`."""
    models = {}
    for file in sorted(files):
        name, part = GGUF_PART.sub("", file), GGUF_PART.search(file)
        is_model = name.endswith(".gguf") and not NOT_A_GGUF_MODEL.search(PurePosixPath(name).name)
        if is_model and name not in models:
            count = int(part[1]) if part else 0
            parts = [GGUF_PART.sub(f"-{i + 1:05}-of-{count:05}", file) for i in range(count)]
            models[name] = parts or [file]
    return models


def matching(models: Models, tag: str) -> list[str]:
    """Those with this path, or else with this tag or file name. Case does not matter."""

    def spellings(name: str) -> list[str]:
        return [spelling.upper() for spelling in (name, name.removesuffix(".gguf"), *models[name])]

    def short_names(name: str) -> list[str]:
        return [tag_of(name) or name, *(PurePosixPath(path).name for path in spellings(name))]

    by_path = [name for name in models if tag.upper() in spellings(name)]
    return by_path or [name for name in models if tag.upper() in short_names(name)]


def choose(models: Models, tag: str, repository: str) -> str:
    found = matching(models, tag) or matching(models, DYNAMIC + tag)
    if len(found) == 1:
        return found[0]
    if found:
        raise CheckpointError(
            f"{repository} has several files for {tag}: {some(found, 20)}. Put one's name after "
            "the colon."
        )
    if not models:
        raise CheckpointError(f"{repository} has no GGUF model. Leave out the colon and the tag.")
    tags = {n: tag_of(n) for n in models}
    names = sorted(t if t and [*tags.values()].count(t) == 1 else n for n, t in tags.items())
    raise CheckpointError(
        f"{repository} has no GGUF file for {tag!r}. Choose one, as in {repository}:{names[0]}. "
        f"It has {some(names, 60)}."
    )


def tag_of(name: str) -> str:
    """The last in its path, as in x-F16-Q4_K_M.gguf and Q8_0/x.gguf. Empty if it has none."""
    return str(["", *_TAG.findall(name.upper())][-1])
