"""Adapters on a device, and their terms in the products of a step."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from umbel.backends.pytorch.devices import memory_for
from umbel.model.architecture import Architecture
from umbel.model.low_rank import Changes, fused
from umbel.model.ops import Linear
from umbel.protocols import AdapterRows, Indices

# By the name of a `Linear`: A' as [inputs, rank] and B' as [rank, outputs]. They stay in float32,
# as in PEFT.
DeviceAdapter: TypeAlias = dict[str, list[torch.Tensor]]


def upload_adapter(model: Architecture, changes: Changes, device: torch.device) -> DeviceAdapter:
    with memory_for("the adapter", device, "Unload another, or lower cache_memory"):
        return {
            linear.name: [torch.from_numpy(each.T.copy()).to(device) for each in factors]
            for linear in model.find(Linear)
            if (factors := fused(linear.weights, changes))
        }


def among(selected: Indices, runs: Sequence[AdapterRows]) -> list[AdapterRows]:
    """The same runs, counted among the selected rows."""
    return [AdapterRows(run.adapter, *np.searchsorted(selected, run[1:]).tolist()) for run in runs]


def add_terms(
    runs: Sequence[AdapterRows], linear: Linear, x: torch.Tensor, results: Sequence[torch.Tensor]
) -> None:
    """In place. `results` are the product's columns, in one piece or several."""
    for adapter, first, end in runs:
        if first < end and linear.name in adapter.weights:
            a, b = adapter.weights[linear.name]
            terms = (x[first:end].float() @ a @ b).split([y.shape[1] for y in results], 1)
            for y, term in zip(results, terms, strict=True):
                y[first:end].add_(term)
