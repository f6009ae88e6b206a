"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.experts import ExpertCount, WithExperts, with_experts_stacked
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, Llama
from umbel.checkpoints.families.rope import Rope, first_rope
from umbel.model.architecture import Layer
from umbel.model.weights import Tensor

_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(WithExperts, Llama):
    places: ClassVar[dict[str, Stored]] = WithExperts.places | {
        "sinks": Stored("layers.{}.self_attn.sinks", bare=True)
    }

    vocab_size: Size = 201088
    max_position_embeddings: Size = 131072
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[LayerType] | None = None
    rope_theta: Positive = 150000.0
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Annotated[float, Field(ge=1.702, le=1.702)] = 1.702
    swiglu_limit: Annotated[float, Field(ge=7, le=7)] = 7.0

    @property
    def rope(self) -> Rope:
        return first_rope(super().rope, Rope.model_validate(_YARN))

    def windows(self) -> list[int | None]:
        return self.alternating(self.layer_types, self.sliding_window, 2)

    def layer(self, window: int | None) -> Layer:
        mlp = replace(self.experts(self.intermediate_size), activation="clamped_silu", bias=True)
        return Layer(replace(self.attention(window), sinks=True), mlp, self.norm)

    def rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_experts_stacked(tensors, paired=True)
