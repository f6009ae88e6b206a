"""Finds each tensor of an architecture among those of a file. Anything that is off is an error."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from umbel.checkpoints.families.base import Family, Stored
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture
from umbel.model.precision import HELD_AS
from umbel.model.weights import Tensor, Weights

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # left by torch.compile and DDP


def match_weights(
    config: Family, tensors: Mapping[str, Tensor], folder: Path
) -> tuple[Architecture, Weights]:
    def mismatch(problem: str) -> CheckpointError:
        return CheckpointError(
            f"The weights in {folder} do not match its config.json: {problem}. "
            "Use files that were saved together."
        )

    found = {_WRAPPERS.sub("", name).removeprefix(config.prefix): t for name, t in tensors.items()}
    if len(found) < len(tensors):
        raise mismatch(f"some tensors are there both with and without the prefix {config.prefix}")
    found = {name: tensor for name, tensor in found.items() if not re.search(config.ignored, name)}
    for name, tensor in found.items():
        if tensor.dtype not in HELD_AS:
            raise CheckpointError(
                f"{name} in {folder} has the type {tensor.dtype}. Use an unquantised checkpoint."
            )
    architecture = config.architecture()
    if architecture.tied and not _merge_tied(config, found):
        architecture = replace(architecture, tied=False)

    shapes = architecture.tensor_shapes()
    places = {name: config.place_of(name) for name in shapes}
    expected = dict.fromkeys(place.name for place in places.values())
    if missing := [name for name in expected if name not in found]:
        raise mismatch(f"they lack {_some(missing)}")
    if extra := [name for name in found if name not in expected]:
        raise mismatch(f"it has no place for {_some(extra)}")
    for name, place in places.items():
        shape = (shapes[name][0] * place.parts, *shapes[name][1:])[:: -1 if place.transposed else 1]
        if found[place.name].shape != shape:
            raise mismatch(f"{place.name} has the shape {found[place.name].shape}, not {shape}")
    return architecture, {name: _cut(found[place.name], place) for name, place in places.items()}


def _merge_tied(config: Family, found: dict[str, Tensor]) -> bool:
    """Leave a tied matrix under the embedding's name alone. False if its two copies differ."""
    embedding, head = config.place_of("embedding").name, config.place_of("head").name
    if embedding in found and head in found and not _equal(found[embedding], found[head]):
        return False
    if head in found:
        found[embedding] = found.pop(head)
    return True


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or len(a.shape) != 2 or 0 in a.shape:
        return False
    return all(np.array_equal(x, y) for (_, x), (_, y) in zip(a.slices(), b.slices(), strict=True))


def _cut(tensor: Tensor, place: Stored) -> Tensor:
    return (tensor.transposed() if place.transposed else tensor).part(place.part, place.parts)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
