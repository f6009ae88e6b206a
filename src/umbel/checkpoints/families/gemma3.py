"""Gemma 3's text model: norms on both sides of each part, and local layers with their own RoPE."""

from dataclasses import replace
from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, LlamaLayout
from umbel.checkpoints.families.rope import Rope, first_rope
from umbel.model.architecture import Layer, Stack
from umbel.model.attention import Attention


class _RopeByLayer(Rope):
    full_attention: Rope | None = None
    sliding_attention: Rope | None = None


_PLACES = LlamaLayout.places | {
    "attention_out_norm": Stored("layers.{}.post_attention_layernorm"),
    "mlp_norm": Stored("layers.{}.pre_feedforward_layernorm"),
    "mlp_out_norm": Stored("layers.{}.post_feedforward_layernorm"),
}


class Gemma3(LlamaLayout):
    places: ClassVar[dict[str, Stored]] = {
        role: place._replace(plus_one=role.endswith("_norm")) for role, place in _PLACES.items()
    }

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: HubActivation = "gelu_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[LayerType] | None = None
    rope_parameters: _RopeByLayer | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    final_logit_softcapping: None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def windows(self) -> list[int | None]:
        if self.layer_types:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        counts = range(1, self.num_hidden_layers + 1)
        return [self.sliding_window if n % self.sliding_window_pattern else None for n in counts]

    def attention(self, window: int | None) -> Attention:
        by_layer = self.rope_parameters or _RopeByLayer.model_validate({})
        if by_layer.model_fields_set - {"full_attention", "sliding_attention"}:
            raise ValueError("rope_parameters may have only full_attention and sliding_attention")
        shape = self.head_size, self.max_position_embeddings
        theta = first_rope(by_layer.full_attention).rope_theta or self.rope_theta
        far = first_rope(self.rope_scaling, by_layer.full_attention).rotary(theta, *shape)
        near = first_rope(by_layer.sliding_attention).rotary(self.rope_local_base_freq, *shape)
        scale, bias = self.query_pre_attn_scalar**-0.5, self.attention_bias
        plain = replace(super().attention(window), qkv_bias=bias, out_bias=bias)
        return replace(plain, scale=scale, rotary=near if window else far, head_norm=self.norm)

    def layer(self, window: int | None) -> Layer:
        mlp = replace(self.mlp(), activation=self.hidden_activation)
        return Layer(self.attention(window), mlp, self.norm, "sandwich")

    def decoder(self) -> Stack:
        return replace(super().decoder(), embedding_scale=self.hidden_size**0.5)
