"""Attention for a group of tiles, over the pages that they gather."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from umbel.backends.pytorch.layout import PAGE_SIZE, TileGroup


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
    cap: float | None = None,
    sinks: torch.Tensor | None = None,  # [heads]
) -> torch.Tensor:
    """[tiles * rows, heads * head size]"""
    (count, rows), (kv_heads, size) = tiles.rows.shape, cache.shape[3:]
    gathered = cache.index_select(0, tiles.pages.flatten()).view(count, -1, 2, kv_heads, size)
    k, v = gathered.permute(2, 0, 3, 1, 4).unbind()
    # The heads that share keys go in as more rows. With enable_gqa and a mask, CUDA would take its
    # unfused path, which copies the keys for each head.
    queries = q.index_select(0, tiles.rows.flatten()).view(count, rows, kv_heads, -1, size)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)
    if cap is None and sinks is None:
        mixed = functional.scaled_dot_product_attention(queries, k, v, mask, scale=scale)
    else:  # which the fused kernels lack
        scores = (queries @ k.mT).float() * scale  # [tiles, KV heads, group * rows, keys]
        scores = (torch.tanh(scores / cap) * cap if cap else scores) + mask
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.view(kv_heads, -1, 1).repeat_interleave(rows, 1))
        mixed = (scores - total).exp().to(v.dtype) @ v
    by_head = torch.unflatten(mixed, 2, (-1, rows))
    return by_head.permute(0, 3, 1, 2, 4).reshape(count * rows, -1)
