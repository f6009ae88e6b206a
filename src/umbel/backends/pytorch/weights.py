"""Named weights, on a device."""

import warnings
from collections.abc import Sequence
from copy import copy

import numpy as np
import torch

from umbel.backends.pytorch import onednn
from umbel.backends.pytorch.devices import multiplies_slowly, upload
from umbel.checkpoints.live.tensors import LiveTensor
from umbel.model.architecture import Architecture
from umbel.model.weights import Tensor, Weights

# Matrices that read one input, so that one product serves them all.
_STACKED = ("query", "key", "value"), ("gate", "up"), ("cross_key", "cross_value")


class DeviceWeights:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        *,
        has_head: bool = True,
        compile: bool = False,
    ) -> None:
        self.has_head = has_head
        self.tensors: dict[str, torch.Tensor] = {}
        self.widths: dict[str, list[int]] = {}  # of the parts of a stack, named "a+b"
        # T5 was trained in bfloat16, and its feed-forward's output passes float16's range.
        self.down_dtype = torch.float32 if model.encoder and dtype == torch.float16 else dtype
        self.widens = multiplies_slowly(dtype, device)
        self.uses_onednn = not compile and onednn.suits(dtype, device)
        self._dtype, self._device = dtype, device

        rest = dict(weights)
        for names in _stacks(weights):
            self._stack(names, rest)
        for name, tensor in rest.items():
            self.tensors[name] = self._load([tensor], self._dtype_of(name))
        layers = *model.encoder, *model.layers
        biases = {layer.bias for layer in layers if layer.bias}
        if self.uses_onednn and not isinstance(weights["embedding"], LiveTensor):
            tables = {"embedding", "positions", *(bias.table for bias in biases)}
            for name, matrix in self.tensors.items():
                if matrix.ndim == 2 and name not in tables:
                    self.tensors[name] = onednn.pack(matrix)
        for bias in biases:
            by_head = self.tensors[bias.table][upload(bias.buckets, np.int64, device)].T
            self.tensors[bias.table] = torch.unflatten(
                by_head, 0, (model.kv_heads, -1)
            ).contiguous()
        self.rotaries = list(dict.fromkeys(layer.rotary for layer in layers if layer.rotary))
        for kind, rotary in enumerate(self.rotaries):
            self.tensors[f"frequencies.{kind}"] = upload(rotary.frequencies, np.float32, device)

    def holding(self, tensors: Sequence[torch.Tensor]) -> "DeviceWeights":
        """A copy with these in place of its own, in order."""
        other = copy(self)
        other.tensors = dict(zip(self.tensors, tensors, strict=True))
        return other

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def _dtype_of(self, name: str) -> torch.dtype:
        role = name.removesuffix(".bias")
        if role.endswith("_norm"):
            return torch.float32
        return self.down_dtype if role.endswith(".down") else self._dtype

    def _stack(self, names: Sequence[str], rest: dict[str, Tensor]) -> None:
        stacked = "+".join(names)
        self.widths[stacked] = [rest[name].shape[0] for name in names]
        for leaf in "", ".bias":
            if names[0] + leaf in rest:
                parts = [rest.pop(name + leaf) for name in names]
                self.tensors[stacked + leaf] = self._load(parts, self._dtype)

    def _load(self, parts: Sequence[Tensor], dtype: torch.dtype) -> torch.Tensor:
        if isinstance(parts[0], LiveTensor):  # with no copy, if it is already as it should be
            return parts[0].value().to(self._device, dtype)
        shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
        whole, offset = torch.empty(shape, dtype=dtype, device=self._device), 0
        for part in parts:
            for start, rows in part.slices():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                    values = torch.from_numpy(np.ascontiguousarray(rows))
                if values.dtype == torch.uint16:
                    values = values.view(torch.bfloat16)
                # Converted on the host, since MPS has no float64.
                whole[offset + start : offset + start + len(rows)] = values.to(dtype)
            offset += part.shape[0]
        return whole


def _stacks(weights: Weights) -> list[list[str]]:
    """A live module's matrices stay apart: stacking would copy them."""
    layers = dict.fromkeys(name.rpartition(".")[0] for name in weights)
    candidates = ([f"{layer}.{role}" for role in roles] for layer in layers for roles in _STACKED)
    return [
        names
        for names in candidates
        if all(name in weights and not isinstance(weights[name], LiveTensor) for name in names)
        and len({f"{name}.bias" in weights for name in names}) == 1
    ]
