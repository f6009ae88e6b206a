"""GPT-2."""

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


class Gpt2(Family):
    prefix = "transformer."
    ignored = r"\.attn\.(masked_)?bias$"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("wte"),
        "positions": Stored("wpe"),
        "attention_norm": Stored("h.{}.ln_1"),
        **dict.fromkeys(("query", "key", "value"), Stored("h.{}.attn.c_attn", transposed=True)),
        "attention_out": Stored("h.{}.attn.c_proj", transposed=True),
        "feed_forward_norm": Stored("h.{}.ln_2"),
        "up": Stored("h.{}.mlp.c_fc", transposed=True),
        "down": Stored("h.{}.mlp.c_proj", transposed=True),
        "final_norm": Stored("ln_f"),
        "head": Stored("lm_head"),
    }

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: HubActivation = "gelu_tanh"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    def architecture(self) -> Architecture:
        head_size = head_size_of(self.n_embd, self.n_head)
        scale = head_size**-0.5 if self.scale_attn_weights else 1.0
        return Architecture(
            family="gpt2",
            vocab_size=self.vocab_size,
            context_length=self.n_positions,
            width=self.n_embd,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_size=head_size,
            feed_forward_width=self.n_inner or 4 * self.n_embd,
            layers=tuple(
                Attention(scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale)
                for layer in range(self.n_layer)
            ),
            norm=Norm("layer", self.layer_norm_epsilon),
            activation=self.activation_function,
            gated=False,
            learned_positions=True,
            tied=self.tie_word_embeddings,
            biased=frozenset(self.places) - {"embedding", "positions", "head"},
        )
