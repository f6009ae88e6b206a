"""The shapes of real Llama models."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    width: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = True

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 8192,
        }

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of a layer."""
        width, inner, kv = self.width, self.feed_forward, self.width // self.heads * self.kv_heads
        attention = {"q": width, "k": kv, "v": kv, "o": width}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"self_attn.{name}_proj": (rows, width) for name, rows in attention.items()} | {
            f"mlp.{name}_proj": size for name, size in mlp.items()
        }

    @property
    def bytes(self) -> int:
        """In 16 bits."""
        layer = sum(rows * columns for rows, columns in self.matrices.values())
        return 2 * (self.layers * layer + (2 - self.tied) * self.vocabulary * self.width)


SHAPES = {
    "135M": Shape(576, 1536, 30, 9, 3, 49152),  # SmolLM2
    "1B": Shape(2048, 8192, 16, 32, 8, 128256),  # Llama 3.2
    "8B": Shape(4096, 14336, 32, 32, 8, 128256, tied=False),  # Llama 3.1
    "tiny": Shape(32, 64, 2, 2, 1, 2048, tied=False),
}
