"""The arithmetic of merging, in float32, whatever wrote the adapter."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.files import some
from umbel.checkpoints.naming import check_readable
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, convert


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

    def check_targets(self, names: Collection[str]) -> None:
        if not self.parts:
            raise self.misfit("it holds no tensors")
        if strays := [name for name in self.parts if name not in names]:
            raise self.misfit(f"the model has no {some(strays)}")

    def need(self, target: str, part: str) -> Tensor:
        if part not in self.parts[target]:
            raise self.misfit(f"it lacks {part} of {target}")
        return self.parts[target][part]

    def merged(self, name: str, weight: Tensor, change: LowRank, *, transposed: bool) -> Tensor:
        """`transposed` says that the weight is kept as [inputs, outputs]."""
        a, b, scale, magnitude = change
        shape = weight.shape[:: -1 if transposed else 1]
        fits = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0
        if not fits or (b.shape[0], a.shape[1]) != shape:
            raise self.misfit(f"{name} has the shape {shape}, and its change {b.shape} x {a.shape}")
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


def floats(tensor: Tensor) -> NDArray[np.float32]:
    return convert(tensor.whole(), "float32")
