"""The arithmetic of merging, in float32, whatever wrote the adapter."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.files import some
from umbel.checkpoints.naming import check_readable
from umbel.checkpoints.saved import SavedModel
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, Weights, convert


class LowRank(NamedTuple):
    """W + scale * B A. With a magnitude (DoRA), each output's row is then given that length."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    magnitude: Tensor | None = None  # [outputs]


class Adapter:
    """An adapter's tensors, by the name of the weight that they change and then by part."""

    def __init__(self, origin: Path) -> None:
        self.origin = origin
        self.parts: dict[str, dict[str, Tensor]] = {}

    def add(self, target: str, part: str, tensor: Tensor) -> None:
        check_readable(f"{part} of {target}", tensor, self.origin)
        if self.parts.setdefault(target, {}).setdefault(part, tensor) is not tensor:
            raise self.misfit(f"it has {part} of {target} twice")

    def take(self, part: str, targets: str | re.Pattern[str] = ".*") -> dict[str, Tensor]:
        """Removes this part of every target that matches the pattern, and gives them by target."""
        chosen = ((n, parts) for n, parts in self.parts.items() if re.fullmatch(targets, n))
        taken = {name: parts.pop(part) for name, parts in chosen if part in parts}
        self.parts = {name: parts for name, parts in self.parts.items() if parts}
        return taken

    def check_not_empty(self) -> None:
        if not self.parts:
            raise self.misfit("it holds no tensors for the text model")

    def check_targets(self, names: Collection[str]) -> None:
        self._check_names(self.parts, names)

    def need(self, target: str, part: str) -> Tensor:
        if part not in self.parts[target]:
            raise self.misfit(f"it lacks {part} of {target}")
        return self.parts[target][part]

    def check_shape(self, name: str, shape: tuple[int, ...], change: LowRank) -> None:
        a, b = change.a.shape, change.b.shape
        if not (len(a) == len(b) == 2 and a[0] == b[1] > 0 and (b[0], a[1]) == shape):
            raise self.misfit(f"{name} has the shape {shape}, and its change {b} x {a}")

    def merged(self, name: str, weight: Tensor, change: LowRank, *, transposed: bool) -> Tensor:
        """`transposed` says that the weight is kept as [inputs, outputs]."""
        a, b, scale, magnitude = change
        self.check_shape(name, shape := weight.shape[:: -1 if transposed else 1], change)
        if magnitude and magnitude.shape != shape[:1]:
            raise self.misfit(f"the magnitudes of {name} have the shape {magnitude.shape}")
        if transposed and magnitude:
            return self.merged(name, weight.transposed(), change, transposed=False).transposed()
        if transposed:  # this way, an embedding is still read in slices
            a, b = b.transposed(), a.transposed()

        def merge(rows: NDArray[np.float32], which: slice) -> NDArray[np.float32]:
            rows = rows + floats(b)[which] @ floats(a) * np.float32(scale)
            if magnitude:
                rows *= (floats(magnitude)[which] / np.linalg.norm(rows, axis=1))[:, None]
            return rows

        return weight.edited(merge)

    def added(self, weights: Weights, changes: Weights) -> dict[str, Tensor]:
        """Each of the weights that has a change, with that added."""
        self._check_names(changes, weights)
        for name, change in changes.items():
            if (shape := weights[name].shape) != change.shape:
                raise self.misfit(f"{name} has the shape {shape}, and its change {change.shape}")
        return {name: _sum(weights[name], change) for name, change in changes.items()}

    def with_rows(self, name: str, weight: Tensor, tokens: Sequence[int], rows: Tensor) -> Tensor:
        """`rows` take the place of these tokens' own."""
        if len(weight.shape) != 2 or rows.shape != (len(tokens), weight.shape[1]):
            raise self.misfit(
                f"trainable_token_indices has {len(tokens)} tokens for {name}, whose new rows "
                f"have the shape {rows.shape}"
            )
        if strays := [str(token) for token in tokens if not 0 <= token < weight.shape[0]]:
            raise self.misfit(f"{name} has no row for {some(strays)} of trainable_token_indices")
        places = np.array(tokens)

        def merge(values: NDArray[np.float32], which: slice) -> NDArray[np.float32]:
            inside, values = (which.start <= places) & (places < which.stop), values.copy()
            values[places[inside] - which.start] = floats(rows)[inside]
            return values

        return weight.edited(merge)

    def misfit(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.origin} does not fit the model: {problem}. "
            "Give the model that it was trained on."
        )

    def _check_names(self, targets: Collection[str], names: Collection[str]) -> None:
        if strays := [name for name in targets if name not in names]:
            raise self.misfit(f"the model has no {some(strays)}")


def with_ties_undone(model: SavedModel) -> dict[str, Tensor]:
    """In training, a change to the embedding or the head left the other as it was."""
    ends = [model.config.place_of(role).name for role in ("embedding", "head")]
    tied = next(filter(None, map(model.tensors.get, ends)), None)
    both = dict.fromkeys(ends, tied) if tied and model.config.architecture().tied else {}
    return both | model.tensors


def product(b: Tensor, a: Tensor, scale: float) -> Tensor:
    def read(start: int, stop: int) -> NDArray[np.float32]:
        return floats(b)[start:stop] @ floats(a) * np.float32(scale)

    return Tensor((b.shape[0], a.shape[1]), "float32", read)


def _sum(weight: Tensor, change: Tensor) -> Tensor:
    total = weight.edited(lambda rows, which: rows + change.read(which.start, which.stop))
    return replace(total, sliceable=weight.sliceable and change.sliceable)


def floats(tensor: Tensor) -> NDArray[np.float32]:
    return convert(tensor.whole(), "float32")
