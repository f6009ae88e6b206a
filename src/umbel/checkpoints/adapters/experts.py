"""LoRA on experts, which an adapter and its base may each keep apart or fused."""

import re
from typing import Any

from numpy.typing import NDArray

from umbel.checkpoints.adapters.merging import floats
from umbel.checkpoints.adapters.peft_adapter import WHOLE, PeftAdapter
from umbel.checkpoints.families.experts import FUSED
from umbel.checkpoints.naming import rearranged
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, Weights

_STACK = re.compile(r"(.*\.experts)\.(\w+\.weight)")


def with_fused_merged(adapter: PeftAdapter, stacked: Weights) -> dict[str, Tensor]:
    """Takes the fused tensors' parts out of the adapter. The family has rearranged `stacked`.

    A change has the layout of the tensor that was trained, so the family can rearrange that too.
    """
    family, origin = adapter.family, adapter.origin
    tensors = {**stacked, **rearranged(family, adapter.take(WHOLE, FUSED), origin)}
    if not (names := list(filter(FUSED.fullmatch, adapter.parts))):
        return tensors
    # Versions of PEFT differ on whether a change is B A or its transpose.
    ways = [
        rearranged(family, {name: _change(adapter, name, transposed) for name in names}, origin)
        for transposed in (False, True)
    ]
    fits = [all(n in tensors and tensors[n].shape == t.shape for n, t in w.items()) for w in ways]
    changes = ways[_was_transposed(adapter) if all(fits) else fits[1]]
    for name in names:
        del adapter.parts[name]
    return tensors | adapter.added(tensors, changes)


def with_experts_apart(stacked: Weights) -> dict[str, Tensor]:
    """A matrix for each expert, under the name that `plain_name` gives it."""
    found = {}
    for name, tensor in stacked.items():
        if (match := _STACK.fullmatch(name)) and len(tensor.shape) == 3:
            for expert in range(tensor.shape[0]):
                found[f"{match[1]}.{expert}.{match[2]}"] = tensor.item(expert)
        else:
            found[name] = tensor
    return found


def _change(adapter: PeftAdapter, name: str, transposed: bool) -> Tensor:
    """B A for each expert, or its transpose."""
    a, b = adapter.need(name, "lora_A"), adapter.need(name, "lora_B")
    rank, scale = adapter.rank_and_scale(name)
    if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or a.shape[0] % rank:
        raise adapter.misfit(
            f"its config gives each expert of {name} the rank {rank}, unlike its shapes "
            f"{b.shape} x {a.shape}"
        )
    experts, rows, columns = a.shape[0] // rank, b.shape[0], a.shape[1]

    def read(start: int, stop: int) -> NDArray[Any]:
        # A's rows go expert by expert, and B's columns rank by rank.
        left = floats(b.mapped(lambda x: x.reshape(len(x), rank, experts)[..., start:stop]))
        right = floats(a.rows(start * rank, (stop - start) * rank)).reshape(-1, rank, columns)
        change = (left.transpose(2, 0, 1) * scale).copy() @ right  # [experts, rows, columns]
        return change.swapaxes(1, 2) if transposed else change

    shape = (experts, columns, rows) if transposed else (experts, rows, columns)
    return Tensor(shape, "float32", read)


def _was_transposed(adapter: PeftAdapter) -> bool:
    """For square matrices, whose shapes cannot tell."""
    version = adapter.config.version
    if version >= (0, 19) and adapter.family.architecture().family == "gpt_oss":
        raise CheckpointError(
            f"The adapter {adapter.origin} has only square experts in target_parameters, and "
            "which way PEFT turned them depends on the version of transformers. Merge it with PEFT."
        )
    return version < (0, 19, 1)
