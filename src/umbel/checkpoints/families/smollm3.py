"""SmolLM3: Llama with no positions in some layers."""

from dataclasses import replace

from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.llama import LayerType, Llama
from umbel.model.architecture import Layer


class SmolLm3(Llama):
    vocab_size: Size = 128256
    max_position_embeddings: Size = 32768
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2e6
    no_rope_layers: list[bool] | None = None  # in spite of its name, true for those with RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return self.windows_by_type(self.layer_types, window)
        return [None if turns else window for turns in self._turns()]

    def layers(self) -> list[Layer]:
        plain = zip(super().layers(), self._turns(), self.windows(), strict=True)
        return [
            layer if turns else replace(layer, mixer=replace(self.attention(window), rotary=None))
            for layer, turns, window in plain
        ]

    def _turns(self) -> list[bool]:
        turns = self.no_rope_layers or [not n for n in self.every(self.no_rope_layer_interval)]
        self.check_layers("no_rope_layers", turns)
        return turns
