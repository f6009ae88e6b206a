"""Qwen3.5: Gated DeltaNet in three layers of four, and gated attention in the others."""

from dataclasses import replace
from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.experts import ExpertCount, WithExperts
from umbel.checkpoints.families.fields import LayerCount, Size, Taps
from umbel.checkpoints.families.llama import Llama
from umbel.checkpoints.families.rope import Share
from umbel.model.architecture import Layer
from umbel.model.attention import Attention
from umbel.model.recurrent import DeltaNet

_PLACES = {
    **{r: place._replace(plus_one=r.endswith("_norm")) for r, place in WithExperts.places.items()},
    **dict.fromkeys(("query", "output_gate"), Stored("layers.{}.self_attn.q_proj", per_head=True)),
    "delta_qkv": Stored("layers.{}.linear_attn.in_proj_qkv"),
    "delta_gate": Stored("layers.{}.linear_attn.in_proj_z"),
    "delta_a": Stored("layers.{}.linear_attn.in_proj_a"),
    "delta_b": Stored("layers.{}.linear_attn.in_proj_b"),
    "convolution": Stored("layers.{}.linear_attn.conv1d"),
    "delta_log_rate": Stored("layers.{}.linear_attn.A_log", bare=True),
    "delta_offset": Stored("layers.{}.linear_attn.dt_bias", bare=True),
    "delta_norm": Stored("layers.{}.linear_attn.norm"),
    "mixer_out": Stored("layers.{}.linear_attn.out_proj"),
    "shared_gate": Stored("layers.{}.mlp.shared_expert.gate_proj"),
    "shared_up": Stored("layers.{}.mlp.shared_expert.up_proj"),
    "shared_down": Stored("layers.{}.mlp.shared_expert.down_proj"),
    "shared_switch": Stored("layers.{}.mlp.shared_expert_gate"),
}


class Qwen35(Llama):
    # Some versions of transformers 5 saved the wrapper's prefix three times.
    prefix = "model.", *["language_model."] * 3, "model."
    places: ClassVar[dict[str, Stored]] = _PLACES
    turns_part_of_a_head = True

    vocab_size: Size = 248320
    max_position_embeddings: Size = 32768
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: Literal["silu"] = "silu"  # of the convolution too
    partial_rotary_factor: Share | None = 0.25
    linear_num_value_heads: Size = 32
    linear_num_key_heads: Size = 16
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Taps = 4
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    tiled_value_heads: bool = False  # not the hub's: a GGUF file has them so

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), head_norm=self.norm, gated=True)

    def layers(self) -> list[Layer]:
        heads = self.linear_num_value_heads, self.linear_num_key_heads
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        attends = [kind == "full_attention" for kind in self.layer_types or ()]
        delta = DeltaNet(self.hidden_size, *heads, *sizes, self.norm, self.tiled_value_heads)
        return self.hybrid(attends or self.every(self.full_attention_interval), delta)


class Qwen35Moe(Qwen35, WithExperts):
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Size | None = 2
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def layer(self, window: int | None) -> Layer:
        shared = replace(self.mlp(), intermediate_size=self.shared_expert_intermediate_size)
        experts = replace(self.experts(self.moe_intermediate_size), shared=shared)
        return replace(super().layer(window), mlp=experts)
