"""Mistral: Llama with a sliding window. Mixtral has experts."""

from dataclasses import replace

from umbel.checkpoints.families.experts import WithExperts
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, LlamaLayout
from umbel.checkpoints.families.rope import Rope
from umbel.model.architecture import Layer


class Mistral(LlamaLayout):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        if self.layer_types:
            return self.windows_by_type(self.layer_types, self.sliding_window)
        return [self.sliding_window] * self.num_hidden_layers


class Ministral3(Mistral):
    vocab_size: Size = 131072
    num_hidden_layers: LayerCount = 34
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    rope_parameters: Rope


class Mixtral(WithExperts, Mistral):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None

    def layer(self, window: int | None) -> Layer:
        return replace(super().layer(window), mlp=self.experts(self.intermediate_size))
