"""GPT-NeoX and Pythia: attention beside the MLP, and RoPE on part of each head."""

from typing import ClassVar

from umbel.checkpoints.families.base import Family, Stored, head_size_of
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.checkpoints.families.rope import Rope, Share, first_rope
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec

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
        "mlp_norm": Stored("layers.{}.post_attention_layernorm"),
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
        size, heads, bias = self.hidden_size, self.num_attention_heads, self.attention_bias
        head_size = head_size_of(size, heads)
        base = first_rope(self.rope_parameters)
        rope = first_rope(self.rope_scaling, base)
        share = rope.partial_rotary_factor or base.partial_rotary_factor or self.rotary_pct
        theta = base.rope_theta or self.rotary_emb_base
        rotary = rope.rotary(theta, int(head_size * share), self.max_position_embeddings)
        norm = NormSpec("layer", self.layer_norm_eps, bias=True)
        layer = Layer(
            Attention(size, heads, heads, head_size, rotary=rotary, qkv_bias=bias, out_bias=bias),
            Dense(size, self.intermediate_size, self.hidden_act, bias=True),
            norm,
            "parallel" if self.use_parallel_residual else "pre",
        )
        decoder = Stack(size, [layer] * self.num_hidden_layers, norm)
        context = rope.stretched(self.max_position_embeddings)
        return Architecture("gpt_neox", self.vocab_size, context, decoder, self.tie_word_embeddings)
