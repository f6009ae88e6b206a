"""`Ops` on torch tensors. The residual stream and the norms are float32 whatever the weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from umbel.backends.pytorch import onednn
from umbel.backends.pytorch.attention import attend, mask_of
from umbel.backends.pytorch.layout import Inputs
from umbel.backends.pytorch.sharding import is_summed
from umbel.backends.pytorch.weights import DeviceWeights
from umbel.model.architecture import Activation, Architecture, Attention, Norm, Rotary

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_WIDEN_FROM = 4  # rows
_WIDEN_ELEMENTS = 1 << 21


class TorchOps:
    """For one forward pass. `total` sums a tensor over the ranks, if `model` is a shard."""

    def __init__(
        self,
        model: Architecture,
        weights: DeviceWeights,
        caches: Sequence[torch.Tensor],
        inputs: Inputs,
        total: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> None:
        self._model, self._weights, self._caches = model, weights, caches
        self._inputs, self._total = inputs, total
        # Layers share these.
        self._turns: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._masks: dict[tuple[str, int | None, str | None], list[torch.Tensor]] = {}

    def embed_tokens(self, name: str) -> torch.Tensor:
        return self._weights.tensors[name].index_select(0, self._inputs.tokens).float()

    def embed_positions(self, name: str) -> torch.Tensor:
        return self._weights.tensors[name].index_select(0, self._inputs.positions).float()

    def norm(self, x: torch.Tensor, name: str, norm: Norm) -> torch.Tensor:
        gain, bias = self._weights.tensors[name], self._weights.tensors.get(f"{name}.bias")
        if (size := gain.shape[0]) < x.shape[1]:
            return self.norm(x.reshape(-1, size), name, norm).view(x.shape)
        if norm.kind == "layer":
            return functional.layer_norm(x.float(), [size], gain, bias, norm.epsilon)
        y = functional.rms_norm(x.float(), [size], gain, norm.epsilon)
        return y if bias is None else y + bias

    def linear(self, x: torch.Tensor, name: str, plus: torch.Tensor | None = None) -> torch.Tensor:
        if name in ("embedding", "head") and not self._weights.has_head:
            return x
        matrix, bias = self._weights.tensors[name], self._weights.tensors.get(f"{name}.bias")
        if self._weights.widens and len(x) >= _WIDEN_FROM:
            y = _widened(x, matrix, bias)
        elif self._weights.uses_onednn:
            y = onednn.linear(x, matrix, bias)
        else:
            y = functional.linear(x.to(matrix.dtype), matrix, bias)
        if self._total and is_summed(name):
            y = self._total(y.float())
        return y if plus is None else plus + y

    def linears(self, x: torch.Tensor, *names: str) -> Sequence[torch.Tensor]:
        stacked = "+".join(names)
        if stacked in self._weights.widths:
            return self.linear(x, stacked).split_with_sizes(self._weights.widths[stacked], dim=1)
        return [self.linear(x, name) for name in names]

    def rotary(self, x: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        kind, half = self._weights.rotaries.index(rotary), len(rotary.frequencies)
        if kind not in self._turns:
            frequencies = self._weights.tensors[f"frequencies.{kind}"]
            angles = self._inputs.positions[:, None, None] * frequencies
            cos, sin = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
            self._turns[kind] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        cos, sin = self._turns[kind]
        heads = torch.unflatten(x, 1, (-1, self._model.head_size))
        is_whole = 2 * half == self._model.head_size
        part = heads if is_whole else heads[..., : 2 * half]
        turned = torch.addcmul(part * cos, part.roll(half, -1), sin)
        if not is_whole:
            turned = torch.cat([turned, heads[..., 2 * half :].float()], -1)
        return turned.flatten(1)

    def store(self, k: torch.Tensor, v: torch.Tensor, layer: int) -> None:
        cache = self._caches[layer]
        rows = torch.cat([k.to(cache.dtype), v.to(cache.dtype)], 1)
        cache.view(-1, rows.shape[1]).index_put_((self._inputs.slots,), rows)

    def attention(self, q: torch.Tensor, layer: int, attention: Attention) -> torch.Tensor:
        model, cache = self._model, self._caches[layer]
        stacks = self._inputs.source if attention.sees == "source" else self._inputs.own
        group = model.heads // model.kv_heads
        table = attention.bias.table if attention.bias else None
        kind = attention.sees, attention.window, table
        if kind not in self._masks:
            bias = self._weights.tensors[table] if table else None
            self._masks[kind] = [
                mask_of(stack, self._inputs.positions, attention.window, bias, group, cache.dtype)
                for stack in stacks.members
            ]
        q = q.to(cache.dtype)
        parts = [
            attend(q, cache, stack, mask, attention.scale)
            for stack, mask in zip(stacks.members, self._masks[kind], strict=True)
        ]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, stacks.places)

    def expand(
        self, x: torch.Tensor, kind: Activation, up: str, gate: str | None = None
    ) -> torch.Tensor:
        if gate is None:
            return _ACTIVATIONS[kind](self.linear(x, up))
        gates, ups = self.linears(x, gate, up)
        return _ACTIVATIONS[kind](gates.to(self._weights.down_dtype)) * ups

    def add(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    def select_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._inputs.selected)


def _widened(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The product in float32, from blocks of the matrix that fit in a CPU's cache."""
    x, rows = x.float(), max(_WIDEN_ELEMENTS // matrix.shape[1], 1)
    parts = [
        functional.linear(x, matrix[at : at + rows].float()) for at in range(0, len(matrix), rows)
    ]
    y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return y if bias is None else y + bias
