"""PEFT's adapter_config.json."""

import math
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.files import Fields, parse_fields, read_json
from umbel.checkpoints.weight_files import ADAPTER_CONFIG
from umbel.errors import CheckpointError

# These choose what to train and how to start, and the saved tensors show the result.
_HARMLESS = {
    *("auto_mapping", "bias", "corda_config", "ensure_weight_tying", "eva_config"),
    *("exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern"),
    *("layers_to_transform", "lora_bias", "lora_dropout", "megatron_core", "modules_to_save"),
    *("peft_version", "qalora_group_size", "runtime_config", "target_modules"),
}


def _ending(pattern: str) -> re.Pattern[str]:
    """Matches the names of the modules that end in it."""
    return re.compile(rf"(.*\.)?({pattern})$")


class PeftConfig(Fields):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Size = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: Any = True
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @property
    def raw(self) -> dict[str, Any]:
        """Jobs' records hold a hash of these, from before the last two fields were read."""
        later = "target_parameters", "trainable_token_indices"
        return {name: value for name, value in super().raw.items() if value or name not in later}

    @property
    def version(self) -> tuple[int, ...]:
        """Empty before PEFT 0.18."""
        given = str((self.model_extra or {}).get("peft_version"))
        return tuple(map(int, re.findall(r"\d{1,9}", given)[:3]))

    @field_validator("init_lora_weights")
    @classmethod
    def _base_is_unchanged(cls, value: Any) -> Any:
        if value not in (True, False, None, "gaussian", "eva", "orthogonal"):
            raise ValueError("that changes the base model too; have PEFT convert it to plain LoRA")
        return value

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _compiles(cls, by_pattern: dict[str, Any] | None) -> dict[str, Any] | None:
        for pattern in by_pattern or ():
            try:
                _ending(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"a key is not a valid regular expression ({error})") from None
        return by_pattern

    @model_validator(mode="after")
    def _nothing_unknown_is_on(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS:
                raise ValueError(f"{name} is not supported; merge it with PEFT, and load that")
        return self

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def setting(by_pattern: dict[str, Any] | None, default: float) -> Any:
            items = (by_pattern or {}).items()
            return next((v for p, v in items if _ending(p).match(module)), default)

        rank = setting(self.rank_pattern, self.r)
        alpha = setting(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters or ())

    def wraps(self, module: str) -> bool:
        """Whether PEFT is sure to give it LoRA. A pattern, or a choice of layers, cannot tell."""
        extra = self.model_extra or {}
        names = extra.get("target_modules")
        if extra.get("layers_to_transform") is not None or extra.get("exclude_modules"):
            return False
        return isinstance(names, list) and any(f".{module}".endswith(f".{n}") for n in names)

    def saves(self, module: str) -> bool:
        names = (self.model_extra or {}).get("modules_to_save")
        return isinstance(names, list) and any(module.endswith(str(name)) for name in names)

    def tokens_of(self, module: str) -> list[int] | None:
        """Those whose rows were trained."""
        given = self.trainable_token_indices
        if isinstance(given, dict):
            return next((tokens for end, tokens in given.items() if module.endswith(end)), None)
        return given


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved, or a LoRA file."
        )
    return parse_fields(read_json(path), PeftConfig, path)
