"""A model's weights, on a device."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from umbel.backends.pytorch import onednn
from umbel.backends.pytorch.devices import multiplies_slowly, upload
from umbel.model.architecture import Architecture
from umbel.model.ops import AttentionSpec, ConvSpec, Linear, Parameter, Rotary
from umbel.model.weights import Tensor, Weights


class DeviceWeights:
    def __init__(
        self, model: Architecture, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        # For each `Linear`, the keys of its matrices and biases: one pair if they are fused.
        self.products: dict[str, list[tuple[str, str | None]]] = {}
        self.dtype = dtype
        self.wide_dtype = torch.float32 if dtype == torch.float16 else dtype
        self.widens = multiplies_slowly(dtype, device)
        self.uses_onednn = onednn.suits(dtype, device)
        self._device = device

        rest = model.parameters
        for linear in model.find(Linear):
            self._add_linear(weights, linear, packs=linear.weights != [model.embedding])
            for parameter in linear.weights + linear.biases:
                del rest[parameter.name]
        # These are few, and meet float32 values.
        taps = {spec.weight for spec in model.find(ConvSpec)}
        for parameter in rest.values():
            is_small = len(parameter.shape) == 1 or parameter in taps
            self._add(weights, [parameter], torch.float32 if is_small else dtype)
        for name, spec in {s.bias.name: s for s in model.find(AttentionSpec) if s.bias}.items():
            by_head = self.tensors[name][upload(spec.buckets, np.int64, device)].T
            self.tensors[name] = torch.unflatten(by_head, 0, (spec.cache.heads, -1)).contiguous()
        self.rotaries = list(dict.fromkeys(model.find(Rotary)))
        for kind, rotary in enumerate(self.rotaries):
            self.tensors[f"frequencies.{kind}"] = upload(rotary.frequencies, np.float32, device)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def _add_linear(self, weights: Weights, linear: Linear, *, packs: bool) -> None:
        """Matrices that are torch tensors already stay as they are: any change would copy them."""
        resident = any(weights[weight.name].resident for weight in linear.weights)
        groups = [slice(i, i + 1) for i in range(len(linear.sizes))] if resident else [slice(None)]
        dtype = self.wide_dtype if linear.wide else self.dtype
        self.products[linear.name] = []
        for group in groups:
            matrix = self._add(weights, linear.weights[group], dtype)
            bias = self._add(weights, linear.biases[group], dtype) if linear.biases else None
            self.products[linear.name].append((matrix, bias))
            if packs and self.uses_onednn and not resident:
                self.tensors[matrix] = onednn.pack(self.tensors[matrix])

    def _add(self, weights: Weights, parts: Sequence[Parameter], dtype: torch.dtype) -> str:
        """Loads the parts, stacked. Returns their key."""
        key = "+".join(part.name for part in parts)
        self.tensors[key] = self._load([weights[part.name] for part in parts], dtype)
        return key

    def _load(self, parts: Sequence[Tensor], dtype: torch.dtype) -> torch.Tensor:
        if parts[0].resident and len(parts) == 1:
            borrowed: torch.Tensor = parts[0].resident()
            return borrowed.to(self._device, dtype)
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
