"""Named weights, packed for the kernels."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.model.architecture import Architecture, PositionBias
from umbel.model.precision import HELD_AS, convert
from umbel.model.weights import Weights

# Four bits in the head alone add more than half to a model's error. Positions are few, and are
# never multiplied.
_SENSITIVE = {
    ("embedding", "int4"): "int8",
    ("head", "int4"): "int8",
    ("positions", "int4"): "float32",
    ("positions", "int8"): "float32",
}


def unquantisable(model: Architecture) -> set[str]:
    """After a LayerNorm, a few of the head's inputs dwarf the rest, and 8 bits lose those."""
    if model.norm and model.norm.kind == "layer":
        return {"embedding" if model.tied else "head"}
    return set()


class PackedWeights:
    def __init__(
        self, cpu: _kernels.Cpu, weights: Weights, dtype: str, unquantised: Collection[str] = ()
    ) -> None:
        self._cpu = cpu
        self._weights = weights
        self._dtype = dtype
        self._unquantised = unquantised
        self._matrices: dict[tuple[str, ...], _kernels.Matrix] = {}

    @property
    def bytes(self) -> int:
        vectors = sum(t.shape[0] for t in self._weights.values() if len(t.shape) == 1)
        return 4 * vectors + sum(matrix.bytes for matrix in self._matrices.values())

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights[name].shape

    def vector(self, name: str) -> list[float]:
        """Gains and biases are few, so they keep the checkpoint's precision."""
        values: list[float] = convert(self._weights[name].whole(), "float32").tolist()
        return values

    def bias(self, *names: str) -> list[float] | None:
        """The biases of the named layers, end to end."""
        if not any(f"{name}.bias" in self._weights for name in names):
            return None
        values = []
        for name in names:
            has_bias = f"{name}.bias" in self._weights
            values += self.vector(f"{name}.bias") if has_bias else [0.0] * self.shape(name)[0]
        return values

    def position_bias(self, bias: PositionBias) -> list[list[float]]:
        """[heads][distances]"""
        table = convert(self._weights[bias.table].whole(), "float32")
        by_head: list[list[float]] = table[list(bias.buckets)].T.tolist()
        return by_head

    def matrix(self, *names: str, gated: bool = False) -> _kernels.Matrix:
        """The named matrices, stacked. A tied one is packed once."""
        if names not in self._matrices:
            dtype = self._dtype_of(names[0])
            outputs = sum(self.shape(name)[0] for name in names)
            inputs = self.shape(names[0])[1]
            matrix = _kernels.Matrix(self._cpu, outputs, inputs, _kernels.Dtype[dtype], gated)
            offset = 0
            for name in names:
                for start, rows in self._weights[name].slices():
                    matrix.fill(offset + start, _handed_over(rows, dtype))
                offset += self.shape(name)[0]
            self._matrices[names] = matrix
        return self._matrices[names]

    def _dtype_of(self, name: str) -> str:
        if name in self._unquantised and self._dtype in ("int8", "int4"):
            return "bfloat16"
        return _SENSITIVE.get((name, self._dtype), self._dtype)


def _handed_over(rows: NDArray[Any], dtype: str) -> NDArray[Any]:
    rows = np.require(
        convert(rows, dtype if dtype in HELD_AS else "float32"), requirements=["C", "A"]
    )
    return rows.view(np.uint16) if rows.itemsize == 2 else rows


def cache_dtype(dtype: str) -> _kernels.Dtype:
    """float16 weights are computed in float32."""
    return _kernels.Dtype.float32 if dtype in ("float32", "float16") else _kernels.Dtype.bfloat16
