"""mT5: T5's layers, with other defaults."""

from umbel.checkpoints.families.fields import LayerCount, Size
from umbel.checkpoints.families.t5 import T5


class Mt5(T5):
    model_type: str = "mt5"
    vocab_size: Size = 250112
    d_ff: Size = 1024
    num_layers: LayerCount = 8
    num_heads: Size = 6
    feed_forward_proj: str = "gated-gelu"
    tie_word_embeddings: bool = False
    transformers_version: str | None = None

    @property
    def _scales_output(self) -> bool:
        """transformers 5 calls every mT5 tied, and scales none."""
        return self.tie_word_embeddings and (self.transformers_version or "").startswith("4.")
