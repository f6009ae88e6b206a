"""Llama, and the layout that many later families share with it."""

from collections.abc import Sized
from dataclasses import replace
from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Family, Stored, kv_heads_of
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.checkpoints.families.rope import Rope, Share, first_rope
from umbel.checkpoints.families.wrappers import NOT_TEXT
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec, Rotary
from umbel.model.recurrent import DeltaNet, ShortConv

LayerType = Literal["full_attention", "sliding_attention"]


class LlamaLayout(Family):
    # The last two are in a multimodal wrapper.
    prefix: ClassVar[tuple[str, ...]] = "model.", "language_model.", "model."
    ignored = rf"rotary_emb\.inv_freq$|{NOT_TEXT}"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("embed_tokens"),
        "attention_norm": Stored("layers.{}.input_layernorm"),
        "query": Stored("layers.{}.self_attn.q_proj"),
        "key": Stored("layers.{}.self_attn.k_proj"),
        "value": Stored("layers.{}.self_attn.v_proj"),
        "query_norm": Stored("layers.{}.self_attn.q_norm"),
        "key_norm": Stored("layers.{}.self_attn.k_norm"),
        "attention_out": Stored("layers.{}.self_attn.o_proj"),
        "mlp_norm": Stored("layers.{}.post_attention_layernorm"),
        "gate": Stored("layers.{}.mlp.gate_proj"),
        "up": Stored("layers.{}.mlp.up_proj"),
        "down": Stored("layers.{}.mlp.down_proj"),
        "final_norm": Stored("norm"),
        "head": Stored("lm_head"),
    }
    turns_part_of_a_head: ClassVar[bool] = False

    model_type: str
    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: HubActivation = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope | None = None  # transformers 5
    rope_scaling: Rope | None = None  # transformers 4, with the next two
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Share | None = None
    rope_interleaved: Literal[False] = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return first_rope(self.rope_scaling, self.rope_parameters)

    def windows(self) -> list[int | None]:
        """For each layer."""
        return [None] * self.num_hidden_layers

    def check_layers(self, field: str, entries: Sized) -> None:
        if len(entries) != self.num_hidden_layers:
            raise ValueError(f"{field} should have an entry for each of num_hidden_layers")

    def every(self, period: int) -> list[bool]:
        """For each layer, whether it is the last of a group of so many."""
        return [number % period == 0 for number in range(1, self.num_hidden_layers + 1)]

    def alternating(
        self, types: list[LayerType] | None, window: int | None, period: int
    ) -> list[int | None]:
        """Unless `types` say otherwise, the last layer of each `period` has no window."""
        if types:
            return self.windows_by_type(types, window)
        return [None if is_full else window for is_full in self.every(period)]

    def windows_by_type(self, types: list[LayerType], window: int | None) -> list[int | None]:
        self.check_layers("layer_types", types)
        if window is None and "sliding_attention" in types:
            raise ValueError("layer_types has sliding_attention, but there is no sliding_window")
        return [window if kind == "sliding_attention" else None for kind in types]

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps)

    def rotary(self, window: int | None) -> Rotary:
        share = self.rope.partial_rotary_factor or self.partial_rotary_factor or 1
        if share != 1 and not self.turns_part_of_a_head:
            raise ValueError(f"partial_rotary_factor is not supported for {self.model_type}")
        # A scaling that was added by hand to a config of transformers 5 leaves theta where it was.
        theta = first_rope(self.rope_parameters).rope_theta or self.rope_theta
        return self.rope.rotary(theta, int(self.head_size * share), self.max_position_embeddings)

    def attention(self, window: int | None) -> Attention:
        heads = self.num_attention_heads
        sizes = self.hidden_size, heads, kv_heads_of(heads, self.num_key_value_heads)
        return Attention(*sizes, self.head_size, rotary=self.rotary(window), window=window)

    def mlp(self) -> Dense:
        return Dense(self.hidden_size, self.intermediate_size, self.hidden_act, gated=True)

    def layer(self, window: int | None) -> Layer:
        return Layer(self.attention(window), self.mlp(), self.norm)

    def layers(self) -> list[Layer]:
        kinds = {window: self.layer(window) for window in set(self.windows())}
        return [kinds[window] for window in self.windows()]

    def hybrid(self, attends: list[bool], recurrent: ShortConv | DeltaNet) -> list[Layer]:
        """Layers, of which those that do not attend have the other mixer."""
        self.check_layers("layer_types", attends)
        if not any(attends):
            raise ValueError("layer_types should have full_attention at least once")
        layer = self.layer(None)
        return [layer if each else replace(layer, mixer=recurrent) for each in attends]

    def decoder(self) -> Stack:
        return Stack(self.hidden_size, self.layers(), self.norm)

    def architecture(self) -> Architecture:
        context, tied = self.rope.stretched(self.max_position_embeddings), self.tie_word_embeddings
        return Architecture(self.model_type, self.vocab_size, context, self.decoder(), tied)


class Llama(LlamaLayout):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, window: int | None) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(window), qkv_bias=bias, out_bias=bias)

    def mlp(self) -> Dense:
        return replace(super().mlp(), bias=self.mlp_bias)
