"""GPT-NeoX and Pythia: attention beside the feed-forward part, and RoPE on part of each head."""

from typing import ClassVar

from umbel.checkpoints.families.base import (
    Family,
    HubActivation,
    LayerCount,
    Positive,
    Size,
    Stored,
    head_size_of,
)
from umbel.checkpoints.families.llama import ATTENTION_MATRICES
from umbel.checkpoints.families.rope import Rope, Share, first_rope
from umbel.model.architecture import Architecture, Attention, Norm

_FUSED = Stored("layers.{}.attention.query_key_value", per_head=True)


class GptNeoX(Family):
    prefix = "gpt_neox."
    ignored = r"\.attention\.(masked_)?bias$|rotary_emb\.inv_freq$"
    copies: ClassVar[dict[str, str]] = {"lm_head.weight": "embed_out.weight"}
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("embed_in"),
        "attention_norm": Stored("layers.{}.input_layernorm"),
        **dict.fromkeys(("query", "key", "value"), _FUSED),
        "attention_out": Stored("layers.{}.attention.dense"),
        "feed_forward_norm": Stored("layers.{}.post_attention_layernorm"),
        "up": Stored("layers.{}.mlp.dense_h_to_4h"),
        "down": Stored("layers.{}.mlp.dense_4h_to_h"),
        "final_norm": Stored("final_layer_norm"),
        "head": Stored("embed_out"),
    }

    vocab_size: Size = 50432
    max_position_embeddings: Size = 2048
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: LayerCount = 44
    num_attention_heads: Size = 64
    hidden_act: HubActivation = "gelu"
    layer_norm_eps: Positive = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False
    rope_parameters: Rope | None = None  # transformers 5
    rope_scaling: Rope | None = None  # transformers 4, with the next two
    rotary_pct: Share = 0.25
    rotary_emb_base: Positive = 10000.0

    def architecture(self) -> Architecture:
        head_size = head_size_of(self.hidden_size, self.num_attention_heads)
        base = first_rope(self.rope_parameters)
        rope = first_rope(self.rope_scaling, base)
        share = rope.partial_rotary_factor or base.partial_rotary_factor or self.rotary_pct
        theta = base.rope_theta or self.rotary_emb_base
        rotary = rope.rotary(theta, int(head_size * share), self.max_position_embeddings)
        unbiased = {"embedding", "head", *(() if self.attention_bias else ATTENTION_MATRICES)}
        return Architecture(
            family="gpt_neox",
            vocab_size=self.vocab_size,
            context_length=rope.stretched(self.max_position_embeddings),
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=head_size,
            feed_forward_width=self.intermediate_size,
            layers=(Attention(head_size**-0.5, rotary),) * self.num_hidden_layers,
            norm=Norm("layer", self.layer_norm_eps),
            activation=self.hidden_act,
            gated=False,
            tied=self.tie_word_embeddings,
            biased=frozenset(self.places) - unbiased,
            wiring="parallel" if self.use_parallel_residual else "pre",
        )
