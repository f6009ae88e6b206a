"""Gemma 2 and 3: norms on both sides of each part, and most layers with a window."""

from dataclasses import replace
from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, Llama
from umbel.checkpoints.families.rope import RopeByLayer
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import Rotary

SANDWICH = Llama.places | {
    "attention_out_norm": Stored("layers.{}.post_attention_layernorm"),
    "mlp_norm": Stored("layers.{}.pre_feedforward_layernorm"),
    "mlp_out_norm": Stored("layers.{}.post_feedforward_layernorm"),
}


class Gemma(Llama):
    places: ClassVar[dict[str, Stored]] = {
        role: place._replace(plus_one=role.endswith("_norm")) for role, place in SANDWICH.items()
    }

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: HubActivation = "gelu_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size = 4096
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: Positive | None = None

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), scale=self.query_pre_attn_scalar**-0.5)

    def mlp(self) -> Dense:
        return replace(super().mlp(), activation=self.hidden_activation)

    def layer(self, window: int | None) -> Layer:
        return replace(super().layer(window), wiring="sandwich")

    def decoder(self) -> Stack:
        return replace(super().decoder(), embedding_scale=self.hidden_size**0.5)

    def architecture(self) -> Architecture:
        return replace(super().architecture(), logit_cap=self.final_logit_softcapping)


class Gemma2(Gemma):
    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    final_logit_softcapping: Positive | None = 30.0
    attn_logit_softcapping: Positive | None = 50.0
    use_bidirectional_attention: Literal[False] | None = False

    def windows(self) -> list[int | None]:
        return self.alternating(self.layer_types, self.sliding_window, 2)

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), cap=self.attn_logit_softcapping)


class Gemma3(Gemma):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    sliding_window_pattern: Size = 6
    rope_parameters: RopeByLayer | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def windows(self) -> list[int | None]:
        return self.alternating(self.layer_types, self.sliding_window, self.sliding_window_pattern)

    def rotary(self, window: int | None) -> Rotary:
        by_layer = self.rope_parameters or RopeByLayer.model_validate({})
        thetas = self.rope_local_base_freq, self.rope_theta
        rope, theta = by_layer.of_layer(window, self.rope_scaling, *thetas)
        return rope.rotary(theta, self.head_size, self.max_position_embeddings)

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), head_norm=self.norm)
