"""Mistral: Llama with a sliding window."""

from umbel.checkpoints.families.fields import Size
from umbel.checkpoints.families.llama import LayerType, LlamaLayout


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
