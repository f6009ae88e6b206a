"""Weights that share a scale."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.model.weights import Tensor

CHUNK = 1 << 19  # weights that are worked on at once, so that each pass stays in the cache


class ScaleTile(NamedTuple):
    """None is the whole axis."""

    outputs: int | None = None
    inputs: int | None = None

    def counts(self, outputs: int, inputs: int) -> tuple[int, int]:
        """How many tiles a matrix has. The last may be short."""
        return ceil(outputs / (self.outputs or outputs)), ceil(inputs / (self.inputs or inputs))

    def for_each_row(self, grid: Tensor, outputs: int) -> Tensor:
        """[tiles down, tiles across] becomes [outputs, tiles across]."""
        height = self.outputs or outputs
        return grid if height == 1 else grid.take(np.arange(outputs) // height)


def apply(
    operation: np.ufunc, values: NDArray[Any], grid: NDArray[Any], groups: int | NDArray[Any]
) -> None:
    """Changes `values` [rows, inputs], which are contiguous, by `grid` [rows, groups].

    `groups` is their size, or the group of each input.
    """
    rows, inputs = values.shape
    if not isinstance(groups, int):
        operation(values, grid.take(groups, axis=1), out=values)
    elif inputs % groups:
        apply(operation, values, grid, np.arange(inputs) // groups)
    else:
        grouped = values.reshape(rows, inputs // groups, groups)
        operation(grouped, grid[..., None], out=grouped)
