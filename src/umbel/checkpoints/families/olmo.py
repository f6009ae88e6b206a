"""OLMo 2 and 3: norms on what each part adds, and on queries and keys across all their heads."""

from dataclasses import replace
from typing import ClassVar

from pydantic import field_validator

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import Positive, Size
from umbel.checkpoints.families.llama import LayerType, Llama
from umbel.checkpoints.families.rope import LAYER_TYPES, RopeByLayer
from umbel.model.architecture import Layer
from umbel.model.attention import Attention
from umbel.model.ops import Rotary


class Olmo2(Llama):
    places: ClassVar[dict[str, Stored]] = Llama.places | {
        "attention_out_norm": Stored("layers.{}.post_attention_layernorm"),
        "mlp_out_norm": Stored("layers.{}.post_feedforward_layernorm"),
    }

    vocab_size: Size = 50304
    rms_norm_eps: Positive = 1e-5

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), head_norm=self.norm, norm_spans_heads=True)

    def layer(self, window: int | None) -> Layer:
        return replace(super().layer(window), wiring="output")


class Olmo3(Olmo2):
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None
    rope_parameters: RopeByLayer | None = None
    rope_theta: Positive = 5e5

    @field_validator("rope_parameters", mode="before")
    @classmethod
    def _by_layer(cls, rope: object) -> object:
        """Early versions of transformers 5 wrote one for all. Only full layers are scaled."""
        if not isinstance(rope, dict) or LAYER_TYPES & rope.keys():
            return rope
        return {"full_attention": rope, "sliding_attention": {"rope_theta": rope.get("rope_theta")}}

    def windows(self) -> list[int | None]:
        return self.alternating(self.layer_types, self.sliding_window, 4)

    def rotary(self, window: int | None) -> Rotary:
        by_layer = self.rope_parameters or RopeByLayer.model_validate({})
        rope, theta = by_layer.of_layer(window, self.rope_scaling, self.rope_theta, self.rope_theta)
        return rope.rotary(theta, self.head_size, self.max_position_embeddings)
