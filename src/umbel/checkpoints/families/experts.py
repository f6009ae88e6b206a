"""What the families with experts share. Their files differ by the version that saved them."""

import re
from collections import defaultdict
from typing import Annotated, ClassVar

import numpy as np
from pydantic import AliasChoices, Field

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.families.llama import LlamaLayout
from umbel.model.experts import Experts
from umbel.model.quantised import stacked_as_stored
from umbel.model.weights import Tensor

ExpertCount = Annotated[
    int, Field(ge=1, le=4096, validation_alias=AliasChoices("num_local_experts", "num_experts"))
]

_BLOCK = r"(layers\.\d+)\.(?:mlp\.|block_sparse_moe\.)?"
_ROUTER = re.compile(rf"{_BLOCK}(?:gate|router|router\.layer|router\.proj)\.(weight|bias)")
_APART = re.compile(rf"{_BLOCK}experts\.(\d+)\.(\w+)\.weight")
FUSED = re.compile(
    rf"{_BLOCK}(?:experts\.(gate_up|down)_proj(_bias)?|(input|output)_linear\.weight)"
)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class WithExperts(LlamaLayout):
    # `rearranged` makes these: [experts, outputs, inputs].
    places: ClassVar[dict[str, Stored]] = LlamaLayout.places | {
        "router": Stored("layers.{}.router"),
        "expert_gate": Stored("layers.{}.experts.gate_proj"),
        "expert_up": Stored("layers.{}.experts.up_proj"),
        "expert_down": Stored("layers.{}.experts.down_proj"),
    }

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2

    def experts(self, size: int) -> Experts:
        counts = self.num_local_experts, self.num_experts_per_tok
        return Experts(self.hidden_size, size, *counts, self.hidden_act)

    def rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_experts_stacked(tensors)


def is_of_experts(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_ROUTER, _APART, FUSED))


def plain_name(name: str) -> str:
    """One name for a router or for one expert's matrix, whatever a file calls it."""
    if match := _APART.fullmatch(name):
        layer, expert, role = match.groups()
        return f"{layer}.experts.{expert}.{_MIXTRAL.get(role, role)}.weight"
    return match.expand(r"\1.router.\2") if (match := _ROUTER.fullmatch(name)) else name


def with_experts_stacked(tensors: dict[str, Tensor], *, paired: bool = False) -> dict[str, Tensor]:
    """If `paired`, fused matrices are [inputs, outputs], with each gate beside its other factor."""
    found, apart = {}, defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in tensors.items():
        if match := _APART.fullmatch(plain_name(name)):
            layer, expert, role = match.groups()
            apart[f"{layer}.experts.{role}.weight"][int(expert)] = tensor
        elif (match := FUSED.fullmatch(name)) and len(tensor.shape) == (2 if match[3] else 3):
            layer, role, bias, old_role = match.groups()
            tensor = tensor.transposed() if paired and not bias else tensor
            is_down = (role or old_role) in ("down", "output")
            for part, each in ({"down": tensor} if is_down else _halves(tensor, paired)).items():
                found[f"{layer}.experts.{part}_proj.{'bias' if bias else 'weight'}"] = each
        else:
            found[plain_name(name)] = tensor
    if twice := found.keys() & apart.keys():
        raise ValueError(f"they have {min(twice)} both fused and for each expert")
    return found | {name: _stacked(name, experts) for name, experts in apart.items()}


def _halves(fused: Tensor, paired: bool) -> dict[str, Tensor]:
    half = fused.shape[1] // 2
    gate, up = (np.s_[:, ::2], np.s_[:, 1::2]) if paired else (np.s_[:, :half], np.s_[:, half:])
    return {"gate": fused.mapped(lambda x: x[gate]), "up": fused.mapped(lambda x: x[up])}


def _stacked(name: str, experts: dict[int, Tensor]) -> Tensor:
    if lacking := set(range(len(experts))) - experts.keys():
        raise ValueError(f"they lack expert {min(lacking)} of {name}")
    if len({tensor.shape for tensor in experts.values()}) > 1:
        raise ValueError(f"the experts of {name} differ in shape")
    return stacked_as_stored([experts[expert] for expert in range(len(experts))])
