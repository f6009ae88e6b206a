"""Rotary positions, and the scalings of them that do not depend on the sequence's length."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, field_validator, model_validator

from umbel.checkpoints.families.fields import Positive, Size
from umbel.checkpoints.files import Fields
from umbel.model.ops import Rotary

Share = Annotated[float, Field(ge=0, le=1)]
LAYER_TYPES = {"full_attention", "sliding_attention"}
_Frequencies = NDArray[np.float32]
_LARGEST_HEAD = 65536  # a damaged config must not cost gigabytes before it is refused


class Rope(Fields):
    """`rope_parameters` of transformers 5, or `rope_scaling` of transformers 4."""

    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: list[Positive] | None = None
    llama_4_scaling_beta: float | None = None

    @field_validator("kind", mode="before")
    @classmethod
    def _by_its_new_name(cls, kind: object) -> object:
        return "longrope" if kind == "su" else kind

    @model_validator(mode="before")
    @classmethod
    def _for_all_layers(cls, values: object) -> object:
        if isinstance(values, dict) and LAYER_TYPES & (values.keys() - cls.model_fields.keys()):
            raise ValueError("it cannot differ by the kind of layer")
        return values

    def rotary(self, theta: float, size: int, context_length: int) -> Rotary:
        """`size` elements of each head turn. `theta` is for a config that has it elsewhere."""
        theta = self.rope_theta or theta
        plain = np.array(plain_rotary(theta, size).frequencies, np.float32)
        trained = self.original_max_position_embeddings or context_length
        if self.kind == "default":
            return Rotary(tuple(plain.tolist()))
        if self.kind == "longrope":
            return self._longrope(plain, trained, self.factor or context_length / trained)
        if self.kind == "proportional":
            plain[int((self.partial_rotary_factor or 1) * size // 2) :] = 0
            return Rotary(tuple((plain / (self.factor or 1)).tolist()))
        factor = self.factor or (self.kind == "yarn") * context_length / trained
        if not factor:
            raise ValueError(f"the {self.kind} RoPE scaling needs a factor")
        slowed, amplitude = np.ones_like(plain), 1.0  # how far each frequency is divided by factor
        if self.kind == "llama3":
            slowed = self._llama3_ramp(plain, trained)
        elif self.kind == "yarn":
            slowed, amplitude = self._yarn_ramp(theta, size, trained), self._yarn_amplitude(factor)
        return Rotary(tuple((plain / factor * slowed + plain * (1 - slowed)).tolist()), amplitude)

    def stretched(self, context_length: int) -> int:
        """The context that this scaling has, for a config that states `context_length`."""
        # These change their arithmetic past the original context, so it ends there.
        if self.kind == "longrope" or self.llama_4_scaling_beta:
            return min(context_length, self.original_max_position_embeddings or context_length)
        # Model cards have users add YaRN to a config, and leave its length as it was.
        if self.kind != "yarn" or not self.original_max_position_embeddings:
            return context_length
        reach = int(self.original_max_position_embeddings * min(self.factor or 1, 2**24))
        return max(context_length, min(reach, 2**24))

    def _longrope(self, plain: _Frequencies, trained: int, factor: float) -> Rotary:
        if len(self.short_factor or ()) != len(plain):
            raise ValueError(f"longrope needs a short_factor of {len(plain)} numbers")
        amplitude = math.sqrt(1 + math.log(factor, trained)) if factor > 1 else 1.0
        slowed = plain / np.array(self.short_factor, np.float32)
        return Rotary(tuple(slowed.tolist()), self.attention_factor or amplitude)

    def _llama3_ramp(self, plain: _Frequencies, trained: int) -> _Frequencies:
        low, high = self.low_freq_factor, self.high_freq_factor
        if not low or not high or low > high:
            raise ValueError("llama3 RoPE scaling needs a low_freq_factor up to high_freq_factor")
        turns = trained / (2 * math.pi / plain)
        return (1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)).astype(np.float32)

    def _yarn_ramp(self, theta: float, size: int, trained: int) -> _Frequencies:
        if theta == 1:
            raise ValueError("yarn RoPE scaling needs a rope_theta above 1")
        low, high = (
            size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        return np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1).astype(np.float32)

    def _yarn_amplitude(self, factor: float) -> float:
        def gain(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(factor, 1))

        if self.attention_factor:
            return self.attention_factor
        both = self.mscale and self.mscale_all_dim
        return gain(self.mscale or 1) / gain(self.mscale_all_dim or 1) if both else gain(1)


class RopeByLayer(Rope):
    """`rope_parameters` of a model whose layers with a window have their own."""

    full_attention: Rope | None = None
    sliding_attention: Rope | None = None

    @model_validator(mode="after")
    def _only_by_layer(self) -> Self:
        others = self.model_fields_set - LAYER_TYPES
        if self.full_attention and self.sliding_attention:  # some savers leave defaults beside them
            others &= self.model_dump(exclude_defaults=True).keys()
        if others:
            raise ValueError("it may have only full_attention and sliding_attention")
        return self

    def of_layer(
        self, window: int | None, scaling: Rope | None, near_theta: float, far_theta: float
    ) -> tuple[Rope, float]:
        """With its theta. The last three are from transformers 4, whose scaling has no window."""
        if window:
            return first_rope(self.sliding_attention), near_theta
        theta = first_rope(self.full_attention).rope_theta or far_theta
        return first_rope(scaling, self.full_attention), theta


def plain_rotary(theta: float, size: int) -> Rotary:
    if size % 2 or size == 0:
        raise ValueError(f"rotary positions need an even head size, not {size}")
    if size > _LARGEST_HEAD:
        raise ValueError(f"the head size, {size}, is above {_LARGEST_HEAD}")
    # Rounded to float32 at each step, as in training: a late position magnifies the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return Rotary(tuple((1 / periods).tolist()))


def first_rope(*given: Rope | None) -> Rope:
    """The first that says anything."""
    return next((r for r in given if r and r.model_fields_set), Rope.model_validate({}))
