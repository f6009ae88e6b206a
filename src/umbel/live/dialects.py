"""The ways to call someone's own module, and to pick rows out of its cache."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_CACHE_NAMES = "cache", "cache_params", "past_key_values"  # transformers' own, newest first


class ModuleInputs(NamedTuple):
    ids: torch.Tensor  # [sequences, new tokens]
    mask: torch.Tensor  # [sequences, all tokens]: 0 for padding, which is on the left
    padded: bool
    source: torch.Tensor | None  # [sequences, tokens], for an encoder
    cache: Any  # None at step 0
    step: int
    wanted: int  # logits are needed for so many of the last positions


@dataclass(frozen=True)
class Dialect:
    """As it stands: from ids to logits, with no cache. The fields say what a module can do."""

    module: Any
    last_only: bool = False  # it gives logits for the last position alone
    caches: bool = False
    chunks: bool = False  # several tokens can follow a cache at once
    pads: bool = False  # sequences of unequal length can share a call

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        """Logits, and the cache."""
        return _logits_in(self.module(call.ids)), None

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        """With `keep`, `cache` must stay as it is."""
        return None


@dataclass(frozen=True)
class Timestep(Dialect):
    masks_past: bool = True  # the mask is for cached tokens too

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        logits, caches = self.module(
            input_ids=call.ids,
            attention_mask=call.mask if self.masks_past else torch.ones_like(call.ids),
            past_caches=call.cache,
            use_cache=True,
            timestep=call.step,
        )
        return logits, caches

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        return [tuple(part[rows.to(part.device)] for part in layer) for layer in cache]


@dataclass(frozen=True)
class Transformers(Dialect):
    takes: frozenset[str] = frozenset()  # the parameters of its forward

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        past, encoded = call.cache or (None, None)
        slot = next((name for name in _CACHE_NAMES if name in self.takes), _CACHE_NAMES[-1])
        arguments: dict[str, Any] = {"use_cache": self.caches, "return_dict": True}
        if past is not None:
            arguments[slot] = past
        if call.source is None:
            arguments["input_ids"] = call.ids
        elif encoded is None:
            arguments |= {"input_ids": call.source, "decoder_input_ids": call.ids}
        else:
            arguments |= {"encoder_outputs": (encoded,), "decoder_input_ids": call.ids}
        if call.padded:
            arguments["attention_mask"] = call.mask
        if call.padded and "position_ids" in self.takes:
            arguments["position_ids"] = (call.mask.cumsum(1) - 1).clamp(0)[:, -call.ids.shape[1] :]
        if "logits_to_keep" in self.takes:
            arguments["logits_to_keep"] = call.wanted
        output = self.module(**arguments)
        return output.logits, (output.get(slot), output.get("encoder_last_hidden_state"))

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        past, encoded = deepcopy(cache[0]) if keep else cache[0], cache[1]
        past.reorder_cache(rows)
        return past, None if encoded is None else encoded[rows.to(encoded.device)]


def parameters_of(module: Any) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(getattr(module, "forward", module)).parameters)
    except (TypeError, ValueError, RuntimeError):  # a compiled program has no signature
        return frozenset()


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
