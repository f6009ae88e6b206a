"""Which GGUF files of a hub repository a tag such as Q4_K_M stands for."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TypeAlias

from umbel.checkpoints.files import some
from umbel.errors import CheckpointError

DEFAULT_TAG = "Q4_K_M"  # llama.cpp's, and Ollama's
DYNAMIC = "UD-"  # Unsloth's mixtures. People leave it out where no plain file has the tag.

Models: TypeAlias = Mapping[str, list[str]]  # the files of each, by its name as one file

_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(
    rf"(?<![A-Z0-9])(?:{DYNAMIC})?(?:[IT]?Q\d|B?FP?16|FP?32|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
# Vision towers, draft heads and calibration data are GGUF files too.
_NO_MODEL = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|imatrix[^-]*$", re.IGNORECASE)


def models_among(files: Iterable[str]) -> Models:
    """A split one has the names of all its parts, even those that are not among `files`."""
    models = {}
    for file in sorted(files):
        if (part := _PART.fullmatch(file)) and (count := int(part[2])):
            if (name := part[1] + part[3]) not in models:
                models[name] = [f"{part[1]}-{i + 1:05}-of-{part[2]}{part[3]}" for i in range(count)]
        elif file.lower().endswith(".gguf"):
            models[file] = [file]
    return {n: parts for n, parts in models.items() if not _NO_MODEL.search(PurePosixPath(n).name)}


def matching(models: Models, tag: str) -> list[str]:
    """Those with this path, or else with this tag or file name. Case does not matter."""

    def spellings(name: str) -> list[str]:
        return [spelling.upper() for spelling in (name, name[: -len(".gguf")], *models[name])]

    def short_names(name: str) -> list[str]:
        return [tag_of(name), *(PurePosixPath(path).name for path in spellings(name))]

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
