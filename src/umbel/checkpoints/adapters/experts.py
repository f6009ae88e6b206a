"""LoRA on experts, which an adapter and its base may each keep apart or fused."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.adapters.merging import Adapter, LowRank
from umbel.checkpoints.adapters.peft_config import PeftConfig
from umbel.checkpoints.stacking import joined
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor

# In the order in which PEFT wraps them, each around the last.
_PARAMETERS = "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# What Mixtral's and Granite's files call them, and what transformers 5 does.
_SYNONYMS = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def parameter_of(module: str, depth: int, config: PeftConfig) -> str:
    """PEFT's keys name the module, and tell its parameters apart only by how deep they lie."""
    wrapped = [name for name in _PARAMETERS if config.targets(f"{module}.{name}")]
    is_fused = module.endswith(".experts") and depth < len(wrapped)
    return wrapped[-1 - depth] if is_fused else "weight"


class ExpertTensors:
    """The base's experts in the layout that its file does not have, to be read and replaced."""

    def __init__(self, adapter: Adapter, config: PeftConfig, tensors: dict[str, Tensor]) -> None:
        self._adapter, self._config, self._tensors = adapter, config, tensors
        # gpt-oss, which alone has these biases, keeps each expert as [inputs, outputs].
        self._transposed = any(name.endswith("experts.down_proj_bias") for name in tensors)
        self._stored = {_plain(name): name for name in tensors}
        self._split: dict[str, list[list[Tensor]]] = {}  # a fused tensor's matrices, by expert

    @staticmethod
    def renaming(names: Iterable[str]) -> Callable[[str], str]:
        """From an adapter's name for a tensor to the base's, where the two have one layout."""
        stored = {_plain(name): name for name in names}
        return lambda name: stored.get(_plain(name), name)

    @property
    def names(self) -> set[str]:
        """Those of the adapter's targets that `get` can give."""
        return {name for name in self._adapter.parts if self._apart(name) or self._within(name)}

    def get(self, name: str) -> Tensor:
        if within := self._within(name):
            fused, expert, index = within
            return self._split[fused][expert][index]
        apart = [[self._tensors[part] for part in parts] for parts in self._apart(name)]
        if len({part.shape for parts in apart for part in parts}) > 1:
            raise self._adapter.misfit(f"the experts of {name} differ in shape")
        return _fused(apart)

    def put(self, name: str, tensor: Tensor) -> None:
        if tensor.shape != self.get(name).shape:
            raise self._adapter.misfit(f"{name} has the shape {tensor.shape}")
        if within := self._within(name):
            fused, expert, index = within
            self._split[fused][expert][index] = tensor
            self._tensors[fused] = _fused(self._split[fused])
        for expert, parts in enumerate(self._apart(name)):
            self._tensors.update(zip(parts, _matrices(tensor, expert, len(parts)), strict=True))

    def merged(self, name: str, fused: Tensor, rank: int, scale: float) -> Tensor:
        adapter, count = self._adapter, fused.shape[0]
        a, b = adapter.need(name, "lora_A"), adapter.need(name, "lora_B")
        if a.shape[:-1] != (count * rank,) or b.shape[1:] != (count * rank,):
            raise adapter.misfit(
                f"its config gives each of the {count} experts of {name} the rank {rank}, "
                f"unlike its shapes {b.shape} x {a.shape}"
            )
        transposed, matrices = self._a_meets_rows, []
        for expert in range(count):
            # A's rows go expert by expert, and B's columns rank by rank.
            own = b.transposed().take(np.arange(expert, count * rank, count)).transposed()
            change = LowRank(a.rows(expert * rank, rank), own, scale)
            (matrix,) = _matrices(fused, expert, 1)
            matrices.append([adapter.merged(name, matrix, change, transposed=transposed)])
        return _fused(matrices)

    @cached_property
    def _a_meets_rows(self) -> bool:
        """PEFT changed this in 0.19, and again in 0.19.1. A matrix that is not square shows it."""
        for name, parts in self._adapter.parts.items():
            shape = (self._tensors.get(name) or self.get(name)).shape
            if len(shape) == 3 and shape[1] != shape[2] and "lora_A" in parts:
                return parts["lora_A"].shape[1:] == shape[1:2]
        if self._transposed and self._config.version >= (0, 19):
            raise CheckpointError(
                f"The adapter {self._adapter.origin} has only square experts in target_parameters, "
                "and which way PEFT turned them depends on transformers. Merge it with PEFT."
            )
        return self._config.version < (0, 19, 1)

    def _apart(self, name: str) -> list[list[str]]:
        """For each expert, the stored matrices that make up this fused tensor."""
        module, _, leaf = _plain(name).rpartition(".")
        experts: list[list[str]] = []
        while leaf in _FUSED:
            parts = [f"{module}.{len(experts)}.{part}.weight" for part in _FUSED[leaf]]
            stored = [self._stored[part] for part in parts if part in self._stored]
            if [len(self._tensors[part].shape) for part in stored] != [2] * len(parts):
                break
            experts.append(stored)
        return experts

    def _within(self, name: str) -> tuple[str, int, int] | None:
        """The stored tensor that holds this matrix of one expert, the expert, and which half."""
        if self._transposed or not (match := _EXPERT.fullmatch(_plain(name))):
            return None
        leaf = "down_proj" if match[3] == "down" else "gate_up_proj"
        fused = self._stored.get(f"{match[1]}.{leaf}", "")
        shape = self._tensors[fused].shape if fused else ()
        if len(shape) != 3 or int(match[2]) >= shape[0]:
            return None
        if fused not in self._split:
            tensor, count = self._tensors[fused], len(_FUSED[leaf])
            self._split[fused] = [_matrices(tensor, expert, count) for expert in range(shape[0])]
        return fused, int(match[2]), int(match[3] == "up")


def _plain(name: str) -> str:
    for old, new in _SYNONYMS.items():
        name = name.replace(old, new)
    return name


def _matrices(fused: Tensor, expert: int, count: int) -> list[Tensor]:
    """One expert's rows, in `count` equal parts."""
    whole = Tensor(
        fused.shape[1:], fused.dtype, lambda a, b: fused.read(expert, expert + 1)[0, a:b], False
    )
    size = whole.shape[0] // count
    return [whole.rows(index * size, size) for index in range(count)]


def _fused(experts: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each expert's matrices, which all have one shape."""

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.stack([joined(matrices).whole() for matrices in experts[start:stop]])

    first = experts[0][0]
    shape = len(experts), len(experts[0]) * first.shape[0], first.shape[1]
    return Tensor(shape, first.dtype, read)
