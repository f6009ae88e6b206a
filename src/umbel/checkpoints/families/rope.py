"""Rotary positions, and the scalings of them that do not depend on the sequence's length."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, field_validator

from umbel.checkpoints.families.fields import Positive, Size
from umbel.checkpoints.files import Fields
from umbel.errors import UnsupportedError
from umbel.model.ops import Rotary

Share = Annotated[float, Field(ge=0, le=1)]
_Frequencies = NDArray[np.float32]
_LARGEST_HEAD = 65536  # a damaged config must not cost gigabytes before it is refused


class Rope(Fields):
    """`rope_parameters` of transformers 5, or `rope_scaling` of transformers 4."""

    kind: Literal["default", "linear", "llama3", "yarn"] = Field(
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

    @field_validator("kind", mode="before")
    @classmethod
    def _fixed(cls, kind: object) -> object:
        if kind in ("dynamic", "longrope", "su"):
            raise UnsupportedError("that RoPE scaling depends on the sequence's length")
        return kind

    def rotary(self, theta: float, size: int, context_length: int) -> Rotary:
        """`size` elements of each head turn. `theta` is for a config that has it elsewhere."""
        theta = self.rope_theta or theta
        plain = np.array(plain_rotary(theta, size).frequencies, np.float32)
        trained = self.original_max_position_embeddings or context_length
        if self.kind == "default":
            return Rotary(tuple(plain.tolist()))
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
        """Model cards have users add YaRN to a config, and leave its length as it was."""
        if self.kind != "yarn" or not self.original_max_position_embeddings:
            return context_length
        reach = int(self.original_max_position_embeddings * min(self.factor or 1, 2**24))
        return max(context_length, min(reach, 2**24))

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
