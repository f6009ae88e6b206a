"""GPT-Neo: unscaled attention, in global and local layers."""

from typing import ClassVar, Literal

from umbel.checkpoints.families.base import (
    Family,
    HubActivation,
    LayerCount,
    Positive,
    Size,
    Stored,
    head_size_of,
)
from umbel.model.architecture import Architecture, Attention, Norm


class GptNeo(Family):
    prefix = "transformer."
    ignored = r"\.attention\.(masked_)?bias$"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("wte"),
        "positions": Stored("wpe"),
        "attention_norm": Stored("h.{}.ln_1"),
        "query": Stored("h.{}.attn.attention.q_proj"),
        "key": Stored("h.{}.attn.attention.k_proj"),
        "value": Stored("h.{}.attn.attention.v_proj"),
        "attention_out": Stored("h.{}.attn.attention.out_proj"),
        "feed_forward_norm": Stored("h.{}.ln_2"),
        "up": Stored("h.{}.mlp.c_fc"),
        "down": Stored("h.{}.mlp.c_proj"),
        "final_norm": Stored("ln_f"),
        "head": Stored("lm_head"),
    }

    vocab_size: Size = 50257
    max_position_embeddings: Size = 2048
    hidden_size: Size = 2048
    intermediate_size: Size | None = None
    num_layers: LayerCount = 24
    num_heads: Size = 16
    # Patterns of layers, each with how often it repeats.
    attention_types: tuple[tuple[tuple[Literal["global", "local"], ...], LayerCount], ...] = (
        (("global", "local"), 12),
    )
    window_size: Size = 256
    activation_function: HubActivation = "gelu_tanh"
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = True

    def architecture(self) -> Architecture:
        kinds = [kind for pattern, repeats in self.attention_types for kind in pattern * repeats]
        if len(kinds) != self.num_layers:
            raise ValueError(f"attention_types has {len(kinds)} layers, unlike num_layers")
        windows = {"global": None, "local": self.window_size}
        return Architecture(
            family="gpt_neo",
            vocab_size=self.vocab_size,
            context_length=self.max_position_embeddings,
            width=self.hidden_size,
            heads=self.num_heads,
            kv_heads=self.num_heads,
            head_size=head_size_of(self.hidden_size, self.num_heads),
            feed_forward_width=self.intermediate_size or 4 * self.hidden_size,
            layers=tuple(Attention(1.0, window=windows[kind]) for kind in kinds),
            norm=Norm("layer", self.layer_norm_epsilon),
            activation=self.activation_function,
            gated=False,
            learned_positions=True,
            tied=self.tie_word_embeddings,
            biased=frozenset(self.places)
            - {"embedding", "positions", "head", "query", "key", "value"},
        )
