"""What a GGUF file says of its architecture. Each key is used, harmless, or refused."""

import re
import reprlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from umbel.errors import CheckpointError
from umbel.model.weights import Weights

_Scalar = TypeVar("_Scalar", int, float, bool, str)
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_MOST_LAYERS = 4096

# Ollama's names for keys, and older ones.
_SYNONYMS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
# Keys that change the arithmetic, if a family leaves them unused, and the values that do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    r"attention\.causal|expert_weights_norm": (True,),
    r"(logit|residual|embedding|expert_weights)_scale|attention\.(output|value)_scale": (0, 1),
    r"expert_(gating_func|group_count)|num_loops|loop\.count": (0, 1),
    r"rope\.scaling\.(factor|attn_factor|yarn_ext_factor)": (0, 1),
    r"\w+capping|swiglu_clamp.*|use_parallel_residual|rope\.scaling\.alpha": (0,),
    r"attention\.(scale|sliding_window|temperature_scale|shared_kv_layers)": (0,),
    r"attention\.(max_alibi_bias|clamp_kqv|qk_clip)|decision\.block_count": (0,),
    r"attention\.rope_pattern": (True,),
    r"tensor_data_layout": ("Meta AI original pth",),
    r"hidden_activation|prism\.hadamard\..*": (),
}


class Hparams:
    """Keys are without the architecture's name. To read one is to take it."""

    def __init__(self, metadata: dict[str, Any], tensors: Weights, origin: Path) -> None:
        self.tensors, self.origin, self._left = tensors, origin, dict(metadata)
        self.name = self.need("general.architecture", str)
        own = {key.removeprefix(f"{self.name}."): value for key, value in metadata.items()}
        self._left = {_SYNONYMS.get(key, key): value for key, value in own.items()}
        self.layers = self.blocks = 0

    def count_layers(self) -> None:
        """The last blocks may guess further tokens, which Umbel does in other ways."""
        self.blocks = self.need("block_count", int)
        self.layers = self.blocks - self.get("nextn_predict_layers", 0)
        if not 0 < self.layers <= self.blocks <= min(len(self.tensors), _MOST_LAYERS):
            raise self.error(
                f"block_count leaves it {self.layers} layers, with {len(self.tensors)} tensors"
            )

    def has(self, key: str) -> bool:
        return key in self._left

    def need(self, key: str, kind: type[_Scalar]) -> _Scalar:
        if not self.has(key):
            raise self.error(f"{key} is missing")
        return self._checked(key, self._left.pop(key), kind)

    def get(self, key: str, default: _Scalar) -> _Scalar:
        return self.need(key, type(default)) if self.has(key) else default

    def by_layer(self, key: str, default: _Scalar) -> list[_Scalar]:
        """A file gives one value for all, or one for each."""
        if not isinstance(self._left.get(key), np.ndarray):
            return [self.get(key, default)] * self.layers
        if len(values := self._left.pop(key)) not in (self.layers, self.blocks):
            raise self.error(f"{key} has {len(values)} entries for {self.layers} layers")
        return [self._checked(key, each, type(default)) for each in values[: self.layers].tolist()]

    def for_all(self, key: str, default: int) -> int:
        """Layers that have no use for it may say 0."""
        values = self.by_layer(key, default)
        if len(set(values) - {0}) != 1 or min(values) < 0:
            raise self.error(f"{key} should be one positive number, not {reprlib.repr(values)}")
        return max(values)

    def pattern(self, key: str, period: int) -> list[bool]:
        """A file may give a period in place of the flags. Its last layer is then the false one."""
        if isinstance(self._left.get(key), np.ndarray):
            return self.by_layer(key, default=False)
        period = self.get(key, period)
        return [period < 1 or number % period > 0 for number in range(1, self.layers + 1)]

    def expect(self, key: str, value: _Scalar) -> None:
        if (given := self.get(key, value)) != value:
            raise self.error(f"{key} is {reprlib.repr(given)}, but only {value} is implemented")

    def layers_with(self, name: str) -> list[bool]:
        return [f"blk.{index}.{name}" in self.tensors for index in range(self.layers)]

    def size(self, name: str, axis: int) -> int | None:
        """Of a tensor, in the first layer that has it. Some files misstate their sizes."""
        names = name, *(f"blk.{index}.{name}" for index in range(self.layers))
        shape = next((self.tensors[each].shape for each in names if each in self.tensors), ())
        return shape[axis] if len(shape) >= -axis else None

    def check_rest(self) -> None:
        for pattern, neutral in _NEUTRAL.items():
            for key in filter(re.compile(pattern).fullmatch, self._left):
                value = self._left[key]
                values = value.tolist() if isinstance(value, np.ndarray) else [value]
                if not all(each in neutral for each in values):
                    shown = reprlib.repr(values if isinstance(value, np.ndarray) else value)
                    raise self.error(f"{key} is {shown}, which is not implemented for {self.name}")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"Umbel cannot run {self.origin}: {problem}.")

    def _checked(self, key: str, value: Any, kind: type[_Scalar]) -> _Scalar:
        is_close_enough = type(value) is int and (
            kind is float or (kind is bool and value in (0, 1))
        )
        if type(value) is not kind and not is_close_enough:
            raise self.error(f"{key} should be {_KINDS[kind]}, not {reprlib.repr(value)}")
        return kind(value)
