"""Weights that a torch module holds, on whatever device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.model.weights import Tensor


@dataclass(frozen=True)
class LiveTensor(Tensor):
    """Rearranged where it lives, so that nothing passes through the host."""

    resident: Callable[[], torch.Tensor] = field(kw_only=True)

    @classmethod
    def of(cls, like: torch.Tensor, value: Callable[[], torch.Tensor] | None = None) -> Tensor:
        """`value` computes a tensor with the shape and dtype of `like`, to stand in its place."""
        dtype = str(like.dtype).removeprefix("torch.")
        return _live(tuple(like.shape), dtype, value or like.detach, sliceable=value is None)

    def transposed(self) -> Tensor:
        return _live(self.shape[::-1], self.dtype, lambda: self.resident().T, self.sliceable)

    def rows(self, first: int, count: int) -> Tensor:
        shape, which = (count, *self.shape[1:]), slice(first, first + count)
        return _live(shape, self.dtype, lambda: self.resident()[which], self.sliceable)

    def take(self, rows: NDArray[np.intp]) -> Tensor:
        shape = len(rows), *self.shape[1:]
        return _live(shape, self.dtype, lambda: self.resident()[rows.tolist()], sliceable=False)

    def edited(self, edit: Callable[[NDArray[np.float32], slice], NDArray[Any]]) -> Tensor:
        return Tensor(self.shape, self.dtype, self.read, self.sliceable).edited(edit)


def _live(
    shape: tuple[int, ...], dtype: str, value: Callable[[], torch.Tensor], sliceable: bool
) -> Tensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        rows = value()[start:stop].cpu()
        return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy()

    return LiveTensor(shape, dtype, read, sliceable, resident=value)
