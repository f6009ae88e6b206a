"""Qwen2, with biases on queries, keys and values, and Qwen3, with a norm on each head."""

from dataclasses import replace

from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.families.llama import LayerType, LlamaLayout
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
