"""A PEFT adapter as low-rank factors, to run beside weights that other requests use without it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from umbel.checkpoints.adapters.merging import LowRank, floats
from umbel.checkpoints.adapters.peft import low_rank_of, read_adapter
from umbel.checkpoints.adapters.peft_adapter import TOKENS, WHOLE, PeftAdapter
from umbel.checkpoints.adapters.peft_config import PeftConfig
from umbel.checkpoints.families.experts import is_of_experts
from umbel.checkpoints.files import is_there, some
from umbel.checkpoints.gguf.tensors import grouped_orders
from umbel.checkpoints.locate import locate_adapter
from umbel.checkpoints.naming import Stacked, stacks_of
from umbel.checkpoints.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from umbel.errors import CheckpointError, warn
from umbel.model.architecture import Architecture
from umbel.model.low_rank import Changes, Factors
from umbel.model.ops import Linear
from umbel.model.recurrent import DeltaNet
from umbel.model.weights import Tensor, Weights

_MERGE = "Merge it as the model loads: umbel.load(base, adapter=...), or --adapter"
# The parts that are more than a low-rank term of a product.
_NEEDS_MERGING = {
    "lora_magnitude_vector": "DoRA (use_dora) on",
    "lora_embedding_A": "LoRA on the embedding",
    "lora_B.bias": "lora_bias for",
    TOKENS: "trainable_token_indices for",
}


def open_peft(source: str) -> tuple[Path, PeftConfig, Weights]:
    """Its weights file, its config and its tensors."""
    path = locate_adapter(source)
    folder = path if path.is_dir() else path.parent
    if not is_there(folder / ADAPTER_CONFIG):
        raise CheckpointError(
            f"{source} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved, with its "
            f"{ADAPTER_WEIGHTS[0]}. Other kinds of adapter can only be merged, with adapter=."
        )
    return read_adapter(folder, None if path in (folder, folder / ADAPTER_CONFIG) else path)


def changes_of(adapter: PeftAdapter, model: Architecture) -> Changes:
    adapter.check_not_empty()
    untied = replace(model, tied=False)  # a change to a tied head leaves the embedding as it is
    multiplied = {matrix for linear in untied.find(Linear) for matrix in linear.weights}
    stacks = stacks_of(adapter.family, untied)
    targets = {each.place.name: each for each in stacks if each.parts[0] in multiplied}
    _check_kinds(adapter, targets)
    adapter.check_targets(targets)
    changes = {
        name: factors
        for target in adapter.parts
        for name, factors in _split(adapter, targets[target], low_rank_of(adapter, target))
    }
    _check_depth(adapter, targets)
    if model.tied and "head" in changes:
        changes[model.embedding.name] = changes.pop("head")
    for delta in model.find(DeltaNet):
        changes |= _with_heads_tiled(delta, changes) if delta.tiled else {}
    return changes


def _check_kinds(adapter: PeftAdapter, targets: dict[str, Stacked]) -> None:
    for name, parts in adapter.parts.items():
        kinds = [kind for part, kind in _NEEDS_MERGING.items() if part in parts]
        if is_of_experts(name) and name not in targets:
            kinds.append("a change to the experts")
        if parts.keys() == {WHOLE}:
            kinds.append("a whole tensor (modules_to_save, bias or new tokens) in place of")
        if kinds:
            raise CheckpointError(
                f"The adapter {adapter.origin} has {kinds[0]} {name}, so it cannot be chosen for "
                f"each request. {_MERGE}."
            )
    # PEFT saves a head's frozen weight beside its LoRA.
    if copies := [name for name, parts in adapter.parts.items() if WHOLE in parts]:
        warn(
            f"The adapter {adapter.origin} has a copy of the base's {some(copies)}, and the "
            f"model's own is used. Was that changed before training? {_MERGE}."
        )


def _split(adapter: PeftAdapter, stack: Stacked, change: LowRank) -> Iterator[tuple[str, Factors]]:
    """A file may keep several of the model's matrices as one. They then share its A."""
    name, shapes = stack.place.name, [part.shape for part in stack.parts]
    adapter.check_shape(name, (sum(shape[0] for shape in shapes), shapes[0][1]), change)
    a, b = floats(change.a), floats(change.b) * np.float32(change.scale)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise CheckpointError(
            f"The adapter {adapter.origin} has a NaN or an infinity for {name}. Its training may "
            "have diverged: use an earlier step."
        )
    rows = stack.unstacked(Tensor(b.shape, "float32", lambda start, stop: b[start:stop]))
    return ((part.name, Factors(a, own.whole())) for part, own in rows)


def _check_depth(adapter: PeftAdapter, targets: dict[str, Stacked]) -> None:
    """Every shape fits if it was trained on a model with fewer layers of the same size."""
    roles = {re.sub(r"\d+", "", name) for name in adapter.parts}
    alike = (name for name in targets if re.sub(r"\d+", "", name) in roles)
    wanted = (name for name in alike if adapter.config.wraps(name.removesuffix(".weight")))
    if lacking := [name for name in wanted if name not in adapter.parts]:
        raise adapter.misfit(f"it lacks {some(lacking)}, which its target_modules include")


def _with_heads_tiled(delta: DeltaNet, changes: Changes) -> dict[str, Factors]:
    """A GGUF file has the value heads in another order than the adapter was trained with."""
    tiled = {}
    for role, order in grouped_orders(delta).items():
        if (name := delta.scope.prefix + role) in changes:
            (a, b), back = changes[name], order.argsort()
            tiled[name] = Factors(a[:, back], b) if role == "mixer_out" else Factors(a, b[back])
    return tiled
