"""Qwen2, with biases on queries, keys and values, and Qwen3, with a norm on each head."""

from dataclasses import replace

from umbel.checkpoints.families.experts import ExpertCount, WithExperts
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, LlamaLayout
from umbel.model.architecture import Layer
from umbel.model.attention import Attention


class _Qwen(LlamaLayout):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the first layer that has the window
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return self.windows_by_type(self.layer_types, window)
        layers = range(self.num_hidden_layers)
        return [window if layer >= self.max_window_layers else None for layer in layers]


class Qwen2(_Qwen):
    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), qkv_bias=True)


class Qwen3(_Qwen):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, window: int | None) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(window), head_norm=self.norm, qkv_bias=bias, out_bias=bias)


class Qwen3Vl(Qwen3):
    """With no images, its three axes of positions are equal, which is ordinary RoPE."""

    max_position_embeddings: Size = 128000
    rope_theta: Positive = 5e5


class Qwen3Moe(WithExperts, Qwen3):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers

    def layers(self) -> list[Layer]:
        experts = replace(self.experts(self.moe_intermediate_size), renormalise=self.norm_topk_prob)
        sparse, dense = self.every(self.decoder_sparse_step), self.mlp_only_layers or ()
        return [
            replace(layer, mlp=experts) if sparse[index] and index not in dense else layer
            for index, layer in enumerate(super().layers())
        ]
