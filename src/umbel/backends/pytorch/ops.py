"""`Ops` on torch tensors. The residual stream and the norms are float32 whatever the weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from umbel.backends.pytorch import onednn
from umbel.backends.pytorch.layout import PAGE_SIZE, Inputs, TileGroup
from umbel.backends.pytorch.weights import DeviceWeights
from umbel.model.ops import Activation, AttentionSpec, KVSpec, Linear, Norm, Parameter, Rotary

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_WIDEN_FROM = 4  # rows
_WIDEN_ELEMENTS = 1 << 21


class TorchOps:
    """For one forward pass. `all_reduce` sums a tensor over the ranks of a split model."""

    def __init__(
        self,
        weights: DeviceWeights,
        caches: Mapping[KVSpec, torch.Tensor],
        inputs: Inputs,
        all_reduce: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._weights, self._tensors, self._caches = weights, weights.tensors, caches
        self._inputs, self._all_reduce = inputs, all_reduce
        # Layers share these.
        self._turns: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._masks: dict[object, list[torch.Tensor]] = {}

    def embed_tokens(self, table: Parameter) -> torch.Tensor:
        return self._tensors[table.name].index_select(0, self._inputs.tokens).float()

    def embed_positions(self, table: Parameter) -> torch.Tensor:
        return self._tensors[table.name].index_select(0, self._inputs.positions).float()

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        gain = self._tensors[norm.gain.name]
        bias = self._tensors[norm.bias.name] if norm.bias else None
        if (size := gain.shape[0]) < x.shape[1]:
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
            bias = self._tensors[spec.bias.name] if spec.bias else None
            self._masks[kind] = [
                mask_of(tiles, self._inputs.positions, spec.window, bias, group, cache.dtype)
                for tiles in groups.members
            ]
        q = q.to(cache.dtype)
        parts = [
            attend(q, cache, tiles, mask, spec.scale)
            for tiles, mask in zip(groups.members, self._masks[kind], strict=True)
        ]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, groups.places)

    def add(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    def select_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._inputs.selected)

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


def kernels_for(device: torch.device) -> AbstractContextManager[object]:
    """Without cuDNN's, which builds a plan for each new shape, and here shapes keep changing."""
    choice = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(choice) if device.type == "cuda" else nullcontext()


def mask_of(
    tiles: TileGroup,
    positions: torch.Tensor,
    window: int | None,
    bias: torch.Tensor | None,  # [KV heads, group, distances]
    group: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """What to add to the scores: [tiles, 1 or KV heads, group * rows, keys]."""
    device = positions.device
    reader = torch.arange(tiles.rows.shape[1], device=device)[:, None]
    holds = (tiles.first_readers[:, None] <= reader) & (reader < tiles.reader_ends[:, None])
    # Keys are [tiles, 1, pages, slots], and queries [tiles, rows, 1, 1].
    key_at = tiles.depths[:, None, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)
    query_at = positions[tiles.rows][..., None, None]
    seen = holds[..., None] & (key_at <= tiles.reach[..., None, None])
    if window:
        seen = seen & (key_at > query_at - window)
    hidden = ~seen.flatten(2)[:, None, None]
    if bias is None:
        scores = torch.zeros(1, 1, group, 1, 1, dtype=dtype, device=device)
    else:
        farthest = bias.shape[-1] // 2
        distances = (key_at - query_at).flatten(2).clamp(-farthest, farthest) + farthest
        scores = bias[:, :, distances].permute(2, 0, 1, 3, 4)
    return torch.where(hidden, -torch.inf, scores).flatten(2, 3).contiguous()


def attend(
    q: torch.Tensor,  # [rows, heads * head size]
    cache: torch.Tensor,  # [pages, slots, 2, KV heads, head size]
    tiles: TileGroup,
    mask: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """[tiles * rows, heads * head size]"""
    (count, rows), (kv_heads, size) = tiles.rows.shape, cache.shape[3:]
    gathered = cache.index_select(0, tiles.pages.flatten()).view(count, -1, 2, kv_heads, size)
    k, v = gathered.permute(2, 0, 3, 1, 4).unbind()
    # The heads that share keys go in as more rows. With enable_gqa and a mask, CUDA would take its
    # unfused path, which copies the keys for each head.
    queries = q.index_select(0, tiles.rows.flatten()).view(count, rows, kv_heads, -1, size)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)
    mixed = functional.scaled_dot_product_attention(queries, k, v, mask, scale=scale)
    by_head = torch.unflatten(mixed, 2, (-1, rows))
    return by_head.permute(0, 3, 1, 2, 4).reshape(count * rows, -1)
