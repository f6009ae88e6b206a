"""LFM2: most layers have a short gated convolution in place of attention."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import Positive, Size, Taps
from umbel.checkpoints.families.llama import LlamaLayout
from umbel.model.architecture import Layer
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.recurrent import ShortConv


class Lfm2(LlamaLayout):
    places: ClassVar[dict[str, Stored]] = LlamaLayout.places | {
        "attention_norm": Stored("layers.{}.operator_norm"),
        "query_norm": Stored("layers.{}.self_attn.q_layernorm"),
        "key_norm": Stored("layers.{}.self_attn.k_layernorm"),
        "attention_out": Stored("layers.{}.self_attn.out_proj"),
        **dict.fromkeys(("conv_b", "conv_c", "conv_x"), Stored("layers.{}.conv.in_proj")),
        "convolution": Stored("layers.{}.conv.conv"),
        "mixer_out": Stored("layers.{}.conv.out_proj"),
        "mlp_norm": Stored("layers.{}.ffn_norm"),
        "gate": Stored("layers.{}.feed_forward.w1"),
        "up": Stored("layers.{}.feed_forward.w3"),
        "down": Stored("layers.{}.feed_forward.w2"),
        "final_norm": Stored("embedding_norm"),
    }

    vocab_size: Size = 65536
    max_position_embeddings: Size = 128000
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = Field(1e-5, alias="norm_eps")
    rope_theta: Positive = 1e6
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    block_ff_dim: Size | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    conv_bias: bool = False
    taps: Taps = Field(3, alias="conv_L_cache")
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), head_norm=self.norm)

    def mlp(self) -> Dense:
        size, multiple = self.block_ff_dim or self.intermediate_size, self.block_multiple_of
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier:
                size = -(-int(size * self.block_ffn_dim_multiplier) // multiple) * multiple
        return Dense(self.hidden_size, size, "silu", gated=True)

    def layers(self) -> list[Layer]:
        indices = range(self.num_hidden_layers)
        attends = [self.full_attn_idxs is None or i in self.full_attn_idxs for i in indices]
        if self.layer_types:
            attends = [kind == "full_attention" for kind in self.layer_types]
        return self.hybrid(attends, ShortConv(self.hidden_size, self.taps, self.conv_bias))
