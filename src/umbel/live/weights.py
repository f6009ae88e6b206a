"""A live module's weights as they act right now, and a cheap way to tell that they have changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import parametrize

from umbel.errors import CheckpointError
from umbel.model.weights import Tensor

_WRAPPERS = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        shape = *self.shape[:-2], *self.shape[:-3:-1]
        return _live(shape, self.dtype, lambda: self.resident().mT, self.sliceable)

    def rows(self, first: int, count: int) -> Tensor:
        shape, which = (count, *self.shape[1:]), slice(first, first + count)
        return _live(shape, self.dtype, lambda: self.resident()[which], self.sliceable)

    def take(self, rows: NDArray[np.intp]) -> Tensor:
        shape = len(rows), *self.shape[1:]
        return _live(shape, self.dtype, lambda: self.resident()[rows.tolist()], sliceable=False)

    def mapped(self, change: Callable[[Any], Any]) -> Tensor:
        shape = super().mapped(change).shape
        return _live(shape, self.dtype, lambda: change(self.resident()), self.sliceable)


def _live(
    shape: tuple[int, ...], dtype: str, value: Callable[[], torch.Tensor], sliceable: bool
) -> Tensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        rows = value()[start:stop].cpu()
        return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy()

    return LiveTensor(shape, dtype, read, sliceable, resident=value)


def unwrapped(module: Any) -> Any:
    """Without torch.compile, which would compile each shape, and DDP, which would talk to peers."""
    while isinstance(module, torch.nn.Module):
        if "_orig_mod" in module._modules:
            module = module._orig_mod
        elif isinstance(module, _WRAPPERS):
            module = module.module
        else:
            break
    return module


def without_peft(module: Any) -> Any:
    """The model inside a PeftModel. Its layers still have their adapters."""
    return unwrapped(module.get_base_model()) if hasattr(module, "get_base_model") else module


def live_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    """By the names of a saved state dict, with adapters and parametrisations applied."""
    if len({parameter.device for parameter in module.parameters()}) > 1:
        raise CheckpointError("its weights are on several devices.")
    plain: dict[int, Tensor] = {}  # a tied matrix is one object, so it need not be compared
    return {
        name: t if isinstance(t, Tensor) else plain.setdefault(id(t), LiveTensor.of(t))
        for name, t in _walk(module, "")
    }


def fingerprint(module: torch.nn.Module) -> list[object]:
    """An update through `.data` or a fused optimiser leaves no trace but in the values, so they are
    all summed, as bits. That takes about as long as one token."""
    marks: list[object] = []
    sums: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in chain(module.parameters(), module.buffers()):
        if type(tensor.data) is not torch.Tensor or tensor.is_meta or tensor.is_sparse:
            return [object()]  # values that cannot be read may have changed
        marks.append((tensor.data_ptr(), tensor.shape, tensor.is_inference() or tensor._version))
        flat = tensor.detach().reshape(-1).contiguous()
        fits = flat.nbytes % 8 == flat.storage_offset() * flat.itemsize % 8 == 0
        sums[flat.device].append(flat.view(_INTEGERS[8 if fits else flat.itemsize]).sum())
    # A hook may steer the model. Each has a number of its own.
    marks += [(*part._forward_pre_hooks, *part._forward_hooks) for part in module.modules()]
    for layer in filter(_is_peft_layer, module.modules()):
        switches = "active_adapters", "disable_adapters", "merged_adapters", "scaling"
        marks.append([repr(getattr(layer, name, None)) for name in switches])
    return [*marks, *(torch.stack(values).tolist() for values in sums.values())]


def _is_peft_layer(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "disable_adapters") and (
        "base_layer" in module._modules or "original_module" in module._modules
    )


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor | Tensor]]:
    if _is_peft_layer(module):
        yield from _adapted(module, prefix)
        return
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if type(parameter.data) is not torch.Tensor or parameter.is_meta:
            raise CheckpointError(f"{prefix}{name} is sharded, quantised or offloaded.")
        yield prefix + name, parameter
    for name, child in module._modules.items():
        if name == "parametrizations" and parametrize.is_parametrized(module):
            for leaf in child:
                value = partial(_parametrised, module, leaf)
                yield prefix + leaf, LiveTensor.of(value(), value)
        elif child is not None:
            yield from _walk(child, f"{prefix}{name}.")


@torch.no_grad()
def _parametrised(module: torch.nn.Module, name: str) -> torch.Tensor:
    value: torch.Tensor = getattr(module, name)
    return value.detach()


def _adapted(layer: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor | Tensor]]:
    active = [] if layer.disable_adapters else list(layer.active_adapters)
    if hasattr(layer, "modules_to_save"):
        copies = [layer.modules_to_save[name] for name in active if name in layer.modules_to_save]
        yield from _walk(copies[0] if copies else layer.original_module, prefix)
        return
    is_lora = hasattr(layer, "lora_A") and not getattr(layer, "lora_variant", None)
    if not is_lora or any(layer.lora_bias.values()) or (layer.merged and layer.disable_adapters):
        raise CheckpointError(f"the adapter on {prefix[:-1]} is not a plain LoRA.")
    own = [name for name in active if name in layer.scaling and not layer.merged]
    for name, value in _walk(layer.base_layer, prefix):
        if own and name == f"{prefix}weight":
            yield name, LiveTensor.of(layer.base_layer.weight, partial(_merged, layer, own))
        else:
            yield name, value


@torch.no_grad()
def _merged(layer: Any, adapters: list[str]) -> torch.Tensor:
    """As PEFT's get_delta_weight, which for 16 bits on a CPU also rewrites the adapter."""
    weight: torch.Tensor = layer.base_layer.weight.float()
    with torch.autocast(weight.device.type, enabled=False):
        for name in adapters:
            if name in layer.lora_A:
                change = layer.lora_B[name].weight.float() @ layer.lora_A[name].weight.float()
                change = change.T if layer.fan_in_fan_out else change
            else:
                a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
                change = (b.float() @ a.float()).T
            weight = weight + change * layer.scaling[name]
    return weight.detach().to(layer.base_layer.weight.dtype)
