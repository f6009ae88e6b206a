"""`Ops` on torch tensors. The residual stream and the norms are float32 whatever the weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch.nn import functional

from umbel.backends.pytorch import onednn
from umbel.backends.pytorch.adapters import add_terms
from umbel.backends.pytorch.attention import attend, mask_of
from umbel.backends.pytorch.layout import Inputs, RowsAndSelected
from umbel.backends.pytorch.recurrent import RecurrentOps, Scan
from umbel.backends.pytorch.weights import DeviceWeights
from umbel.model.ops import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    KVSpec,
    Linear,
    Norm,
    Parameter,
    Rotary,
    StateSpec,
)

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "clamped_silu": lambda x: x.clamp(max=_CLAMP) * torch.sigmoid(1.702 * x.clamp(max=_CLAMP)),
}
_CLAMP = 7
_WIDEN_FROM = 4  # rows
_WIDEN_ELEMENTS = 1 << 21


class TorchOps(RecurrentOps):
    """For one forward pass. `all_reduce` sums a tensor over the ranks of a split model."""

    def __init__(
        self,
        weights: DeviceWeights,
        caches: Mapping[KVSpec | StateSpec, torch.Tensor],
        inputs: Inputs,
        all_reduce: Callable[[torch.Tensor], torch.Tensor],
        scan: Scan | None = None,
        adapters: RowsAndSelected = ((), ()),
    ) -> None:
        super().__init__(weights.tensors, caches, scan)
        self._weights, self._inputs, self._all_reduce = weights, inputs, all_reduce
        self._adapters, self._selected_adapters = adapters
        # Layers share these.
        self._turns: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._masks: dict[object, list[torch.Tensor]] = {}

    def embed_tokens(self, table: Parameter) -> torch.Tensor:
        return self._tensors[table.name].index_select(0, self._inputs.tokens).float()

    def embed_positions(self, table: Parameter) -> torch.Tensor:
        return self._tensors[table.name].index_select(0, self._inputs.positions).float()

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        gain, bias = self._optional(norm.gain), self._optional(norm.bias)
        if (size := norm.size) < x.shape[1]:
            return self.norm(x.reshape(-1, size), norm).view(x.shape)
        if norm.spec.kind == "layer":
            return functional.layer_norm(x.float(), [size], gain, bias, norm.spec.epsilon)
        y = functional.rms_norm(x.float(), [size], gain, norm.spec.epsilon)
        return y if bias is None else y + bias

    def linear(
        self, x: torch.Tensor, linear: Linear, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        (y,) = self.linears(x, linear)
        if linear.all_reduce:
            y = self._all_reduce(y.float())
        return y if residual is None else residual + y

    def linears(self, x: torch.Tensor, linear: Linear) -> Sequence[torch.Tensor]:
        results = [self._product(x, *keys) for keys in self._weights.products[linear.name]]
        add_terms(self._adapters, linear, x, results)
        is_fused = len(results) < len(linear.sizes)
        return results[0].split_with_sizes(linear.sizes, dim=1) if is_fused else results

    def activate(
        self, x: torch.Tensor, linear: Linear, kind: Activation, *, wide: bool = False
    ) -> torch.Tensor:
        *gates, ups = self.linears(x, linear)
        if not gates:
            return _ACTIVATIONS[kind](ups)
        dtype = self._weights.wide_dtype if wide else self._weights.dtype
        return _ACTIVATIONS[kind](gates[0].to(dtype)) * ups

    def rotary(self, x: torch.Tensor, rotary: Rotary, head_size: int) -> torch.Tensor:
        kind, half = self._weights.rotaries.index(rotary), len(rotary.frequencies)
        if kind not in self._turns:
            frequencies = self._tensors[f"frequencies.{kind}"]
            angles = self._inputs.positions[:, None, None] * frequencies
            cos, sin = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
            self._turns[kind] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        cos, sin = self._turns[kind]
        heads = torch.unflatten(x, 1, (-1, head_size))
        is_whole = 2 * half == head_size
        part = heads if is_whole else heads[..., : 2 * half]
        turned = torch.addcmul(part * cos, part.roll(half, -1), sin)
        if not is_whole:
            turned = torch.cat([turned, heads[..., 2 * half :].float()], -1)
        return turned.flatten(1)

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVSpec) -> None:
        pool = self._caches[cache]
        rows = torch.cat([k.to(pool.dtype), v.to(pool.dtype)], 1)
        pool.view(-1, rows.shape[1]).index_put_((self._inputs.slots,), rows)

    def attention(self, q: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        cache = self._caches[spec.cache]
        group = q.shape[1] // (spec.cache.heads * spec.cache.head_size)
        groups = self._inputs.source if spec.sees == "source" else self._inputs.own
        kind = spec.sees, spec.window, spec.bias, group
        if kind not in self._masks:
            bias = self._optional(spec.bias)
            self._masks[kind] = [
                mask_of(tiles, self._inputs.positions, spec.window, bias, group, cache.dtype)
                for tiles in groups.members
            ]
        q = q.to(cache.dtype)
        parts = [
            attend(q, cache, tiles, mask, spec.scale, spec.cap, self._optional(spec.sinks))
            for tiles, mask in zip(groups.members, self._masks[kind], strict=True)
        ]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, groups.places)

    def add(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    def experts(self, x: torch.Tensor, logits: torch.Tensor, spec: ExpertsSpec) -> torch.Tensor:
        top, chosen = logits.float().topk(spec.top_k)  # [rows, top_k]
        shares = top.softmax(1) if spec.renormalise else logits.float().softmax(1).gather(1, chosen)
        if spec.scales:
            shares = shares * self._tensors[spec.scales.name][chosen]
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten()).tolist()  # which waits for the device
        runs = x[order // spec.top_k].split_with_sizes(counts)
        parts = [self._expert(rows, spec, index) for index, rows in enumerate(runs) if len(rows)]
        results = torch.cat(parts)[order.argsort()] if parts else x
        y = (results.view(*shares.shape, x.shape[1]) * shares[..., None]).sum(1)
        return self._all_reduce(y) if spec.all_reduce else y

    def multiply(
        self, a: torch.Tensor, b: torch.Tensor, kind: Activation | None = None
    ) -> torch.Tensor:
        return (_ACTIVATIONS[kind](a.float()) if kind else a.float()) * b

    def scale(self, x: torch.Tensor, factor: float | Parameter) -> torch.Tensor:
        return x * (self._tensors[factor.name] if isinstance(factor, Parameter) else factor)

    def cap(self, x: torch.Tensor, limit: float) -> torch.Tensor:
        return torch.tanh(x.float() / limit) * limit

    def split(self, x: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        return x.split_with_sizes(list(sizes), dim=1)

    def select_rows(self, x: torch.Tensor) -> torch.Tensor:
        self._adapters = self._selected_adapters  # no later product has the other rows
        return x.index_select(0, self._inputs.selected)

    def _optional(self, parameter: Parameter | None) -> torch.Tensor | None:
        return self._tensors[parameter.name] if parameter else None

    def _expert(self, x: torch.Tensor, spec: ExpertsSpec, index: int) -> torch.Tensor:
        def product(x: torch.Tensor, weight: Parameter, bias: Parameter | None) -> torch.Tensor:
            matrix = self._tensors[weight.name][index]
            offsets = self._tensors[bias.name][index] if bias else None
            if self._weights.widens and len(x) >= _WIDEN_FROM:
                return _widened(x, matrix, offsets)
            return functional.linear(x.to(matrix.dtype), matrix, offsets).float()

        gate, up = (product(x, *pair) for pair in zip_longest(spec.ups, spec.up_biases))
        if spec.activation == "clamped_silu":
            up = up.clamp(-_CLAMP, _CLAMP) + 1
        return product(_ACTIVATIONS[spec.activation](gate) * up, spec.down, spec.down_bias)

    def _product(self, x: torch.Tensor, matrix_key: str, bias_key: str | None) -> torch.Tensor:
        matrix, bias = self._tensors[matrix_key], self._tensors[bias_key] if bias_key else None
        if self._weights.widens and len(x) >= _WIDEN_FROM:
            return _widened(x, matrix, bias)
        if self._weights.uses_onednn:
            return onednn.linear(x, matrix, bias)
        return functional.linear(x.to(matrix.dtype), matrix, bias)


def _widened(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The product in float32, from blocks of the matrix that fit in a CPU's cache."""
    x, rows = x.float(), max(_WIDEN_ELEMENTS // matrix.shape[1], 1)
    blocks = (matrix[at : at + rows].float() for at in range(0, len(matrix), rows))
    parts = [functional.linear(x, block) for block in blocks]
    y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return y if bias is None else y + bias
