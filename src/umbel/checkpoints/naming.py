"""Finds each tensor of an architecture among those of a file. Anything that is off is an error."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umbel.checkpoints.families.base import Family, Stored
from umbel.checkpoints.files import some
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.ops import Parameter
from umbel.model.quantised import READABLE, as_stored
from umbel.model.weights import Tensor, Weights

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # left by torch.compile and DDP


class Stacked(NamedTuple):
    """A tensor of a file, and the model's tensors that it holds."""

    place: Stored
    parts: list[Parameter]
    head_size: int

    def unstacked(self, tensor: Tensor) -> Iterator[tuple[Parameter, Tensor]]:
        """`tensor` has a row for each output, in the file's order."""
        place, size, first = self.place, self.head_size, 0
        if place.plus_one:
            tensor = tensor.edited(lambda gain, _: gain + 1)
        if place.per_head:  # [heads, roles, size]
            rows = np.arange(tensor.shape[0]).reshape(-1, len(self.parts), size)
            tensor = tensor.take(rows.swapaxes(0, 1).ravel())
        if place.interleaved:  # one order for queries and keys leaves their products as they were
            rows = np.arange(tensor.shape[0]).reshape(-1, size // 2, 2)  # [heads, pairs, 2]
            tensor = tensor.take(rows.swapaxes(1, 2).ravel())
        for part in self.parts:
            yield part, tensor.rows(first, part.shape[0])
            first += part.shape[0]


def bare_name(name: str, prefix: str | tuple[str, ...] = "") -> str:
    """Several prefixes are taken off in turn."""
    prefixes = [prefix] if isinstance(prefix, str) else prefix
    return reduce(str.removeprefix, prefixes, _WRAPPERS.sub("", name))


def bare_tensors(config: Family, tensors: Mapping[str, Tensor], origin: Path) -> dict[str, Tensor]:
    """Under the names of the family's `places`, without buffers and repeats."""
    found: dict[str, Tensor] = {}
    for given, tensor in tensors.items():
        name = bare_name(given, config.prefix)
        if config.ignores(name):
            continue
        check_readable(given, tensor, origin)
        name = config.copies.get(name, name)
        if found.setdefault(name, tensor) is not tensor and not _equal(found[name], tensor):
            is_shared = name in config.copies.values() and config.architecture().encoder
            advice = (
                "Umbel's encoder and decoder share one embedding" if is_shared else "Remove one"
            )
            raise CheckpointError(
                f"{origin} has {name} twice, once as {given}, and the two differ. {advice}."
            )
    return found


def check_readable(name: str, tensor: Tensor, origin: Path) -> None:
    if tensor.dtype not in READABLE:
        raise CheckpointError(
            f"{name} in {origin} has the type {tensor.dtype}. Use an unquantised checkpoint."
        )


def mismatch(origin: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The weights in {origin} do not match the model's config: {problem}. "
        "Use files that were saved together."
    )


def rearranged(config: Family, tensors: Weights, origin: Path) -> dict[str, Tensor]:
    try:
        return config.rearranged(dict(tensors))
    except ValueError as error:
        raise mismatch(origin, str(error)) from None


def match_weights(
    config: Family, tensors: Mapping[str, Tensor], origin: Path
) -> tuple[Architecture, Weights]:
    """For `bare_tensors`."""
    found, architecture = rearranged(config, tensors, origin), config.architecture()
    if architecture.tied and not _merge_tied(config, found):
        architecture = replace(architecture, tied=False)

    stacks = stacks_of(config, architecture)
    expected = {stack.place.name for stack in stacks}
    if missing := sorted(expected - found.keys()):
        raise mismatch(origin, f"they lack {some(missing)}")
    if extra := [name for name in found if name not in expected]:
        raise mismatch(origin, f"it has no place for {some(extra)}")
    weights: dict[str, Tensor] = {}
    for stack in stacks:
        place, parts, tensor = stack.place, stack.parts, found[stack.place.name]
        shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
        if tensor.shape != (shape := shape[:: -1 if place.transposed else 1]):
            raise mismatch(origin, f"{place.name} has the shape {tensor.shape}, not {shape}")
        tensor = tensor.transposed() if place.transposed else tensor
        weights |= {part.name: own for part, own in stack.unstacked(tensor)}
    return architecture, weights


def stacks_of(config: Family, model: Architecture) -> list[Stacked]:
    attentions = model.find(Attention)
    head_sizes = {w.name: each.head_size for each in attentions for w in each.find(Parameter)}
    stacks: defaultdict[Stored, list[Parameter]] = defaultdict(list)
    for name, parameter in model.parameters.items():
        stacks[config.place_of(name)].append(parameter)
    return [Stacked(at, parts, head_sizes.get(parts[0].name, 0)) for at, parts in stacks.items()]


def _merge_tied(config: Family, found: dict[str, Tensor]) -> bool:
    """Leave a tied matrix under the embedding's name alone. False if its two copies differ."""
    embedding, head = config.place_of("embedding").name, config.place_of("head").name
    if embedding in found and head in found and not _equal(found[embedding], found[head]):
        return False
    if head in found:
        found[embedding] = found.pop(head)
    return True


def _equal(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or len(a.shape) != 2 or 0 in a.shape or a.sliceable != b.sliceable:
        return False
    if (a := as_stored(a)).shape != (b := as_stored(b)).shape:
        return False
    return all(np.array_equal(x, y) for (_, x), (_, y) in zip(a.slices(), b.slices(), strict=True))
