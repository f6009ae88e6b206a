"""Gemma 4: layers with their own head sizes and inputs, of which the last reuse earlier caches."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from umbel.checkpoints.families.base import Stored, kv_heads_of
from umbel.checkpoints.families.experts import WithExperts, with_experts_stacked
from umbel.checkpoints.families.fields import LayerCount, Size
from umbel.checkpoints.families.gemma import SANDWICH, Gemma
from umbel.checkpoints.families.rope import RopeByLayer
from umbel.checkpoints.files import Fields
from umbel.model.architecture import Layer, Stack
from umbel.model.attention import Attention
from umbel.model.experts import DenseAndExperts, Experts
from umbel.model.layer_inputs import LayerInputs
from umbel.model.mlp import Dense
from umbel.model.weights import Tensor

_Count = Annotated[int, Field(ge=0, le=2**24)]
_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_PLACES = {
    "layer_embedding": Stored("embed_tokens_per_layer"),
    "layer_projection": Stored("per_layer_model_projection"),
    "layer_projection_norm": Stored("per_layer_projection_norm"),
    "input_gate": Stored("layers.{}.per_layer_input_gate"),
    "input_out": Stored("layers.{}.per_layer_projection"),
    "input_out_norm": Stored("layers.{}.post_per_layer_input_norm"),
    "factor": Stored("layers.{}.layer_scalar", bare=True),
    "dense_out_norm": Stored("layers.{}.post_feedforward_layernorm_1"),
    "router_norm": Stored("layers.{}.router.scale", bare=True),
    "expert_scales": Stored("layers.{}.router.per_expert_scale", bare=True),
    "experts_norm": Stored("layers.{}.pre_feedforward_layernorm_2"),
    "experts_out_norm": Stored("layers.{}.post_feedforward_layernorm_2"),
}


class _HeadSizes(Fields):
    model_config = ConfigDict(extra="forbid")

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4(Gemma):
    places: ClassVar[dict[str, Stored]] = WithExperts.places | SANDWICH | _PLACES

    vocab_size: Size = 262144
    max_position_embeddings: Size = 131072
    num_hidden_layers: LayerCount = 30
    sliding_window: Size = 512
    rope_parameters: RopeByLayer | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    per_layer_config: dict[int, _HeadSizes] | None = None  # or else the next two
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False  # in those layers
    vocab_size_per_layer_input: _Count = 262144
    hidden_size_per_layer_input: _Count | None = 256
    enable_moe_block: bool = False
    num_experts: Annotated[int, Field(ge=1, le=4096)] | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def windows(self) -> list[int | None]:
        return [*self.alternating(self.layer_types, self.sliding_window, 6)[:-1], None]

    def layers(self) -> list[Layer]:
        windows, owners = self.windows(), self._owners
        newest = {windows[index]: index for index in owners}
        if newest.keys() != set(windows):
            raise ValueError("num_kv_shared_layers leaves a kind of layer with no cache to read")
        layers = list[Layer]()
        for index, window in enumerate(windows):
            own, mlp = self._attention(index, window), self.mlp()
            if index not in owners:
                own = replace(self._attention(newest[window], window), reuses=newest[window])
                width = mlp.intermediate_size * (2 if self.use_double_wide_mlp else 1)
                mlp = replace(mlp, intermediate_size=width)
            layers.append(Layer(own, self._beside_experts(mlp), self.norm, "sandwich"))
        return layers

    def decoder(self) -> Stack:
        stack, inputs = super().decoder(), None
        if size := self.hidden_size_per_layer_input:
            if self.vocab_size_per_layer_input < self.vocab_size:
                raise ValueError("vocab_size_per_layer_input is less than vocab_size")
            sizes = self.vocab_size_per_layer_input, self.hidden_size, len(stack.layers), size
            inputs = LayerInputs(*sizes, self.norm, self.hidden_activation)
        return replace(stack, layer_inputs=inputs, scales_layers=True)

    def ignores(self, name: str) -> bool:
        # Some files have keys and values for the layers that reuse a cache.
        reusing = range(len(self._owners), self.num_hidden_layers)
        unused = tuple(f"layers.{index}.self_attn.{kind}_" for index in reusing for kind in "kv")
        return name.startswith(unused) or super().ignores(name)

    def rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_experts_stacked(tensors)

    @property
    def _owners(self) -> range:
        """The layers that have a cache of their own."""
        return range(self.num_hidden_layers - self.num_kv_shared_layers)

    def _attention(self, index: int, window: int | None) -> Attention:
        key_is_value, own = self.attention_k_eq_v and not window, _HeadSizes()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, own)
        elif not window:
            kv_heads = self.num_global_key_value_heads if key_is_value else None
            own = _HeadSizes(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        heads, size = self.num_attention_heads, own.head_dim or self.head_size
        by_layer = self.rope_parameters or RopeByLayer.model_validate(_ROPE)
        rope, theta = by_layer.of_layer(window, None, 1e4, 1e6)
        return Attention(
            self.hidden_size,
            heads,
            kv_heads_of(heads, own.num_key_value_heads or self.num_key_value_heads),
            size,
            scale=1.0,
            rotary=rope.rotary(theta, size, self.max_position_embeddings),
            window=window,
            head_norm=self.norm,
            value_norm=self.norm,
            key_is_value=key_is_value,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def _beside_experts(self, dense: Dense) -> Dense | DenseAndExperts:
        if not self.enable_moe_block:
            return dense
        if not (self.moe_intermediate_size and self.num_experts and self.top_k_experts):
            raise ValueError("experts need moe_intermediate_size, num_experts and top_k_experts")
        sizes = self.hidden_size, self.moe_intermediate_size, self.num_experts, self.top_k_experts
        experts = Experts(*sizes, self.hidden_activation, scaled=True)
        return DenseAndExperts(self.hidden_size, dense, experts, self.norm)
