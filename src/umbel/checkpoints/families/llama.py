"""Llama, and the models that share its layout, such as SmolLM2."""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, field_validator, model_validator

from umbel.checkpoints.families.base import (
    Family,
    HubActivation,
    LayerCount,
    Positive,
    Size,
    Stored,
)
from umbel.checkpoints.files import Fields
from umbel.model.architecture import Architecture, Attention, Norm, Rotary


class _Rope(Fields):
    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None

    @field_validator("kind")
    @classmethod
    def _unscaled(cls, kind: str) -> str:
        if kind != "default":
            raise ValueError("RoPE scaling is not supported; use a model without it")
        return kind


class Llama(Family):
    prefix = "model."
    ignored = r"rotary_emb\.inv_freq$"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("embed_tokens"),
        "attention_norm": Stored("layers.{}.input_layernorm"),
        "query": Stored("layers.{}.self_attn.q_proj"),
        "key": Stored("layers.{}.self_attn.k_proj"),
        "value": Stored("layers.{}.self_attn.v_proj"),
        "attention_out": Stored("layers.{}.self_attn.o_proj"),
        "feed_forward_norm": Stored("layers.{}.post_attention_layernorm"),
        "gate": Stored("layers.{}.mlp.gate_proj"),
        "up": Stored("layers.{}.mlp.up_proj"),
        "down": Stored("layers.{}.mlp.down_proj"),
        "final_norm": Stored("norm"),
        "head": Stored("lm_head"),
    }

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
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: _Rope | None = None  # transformers 5
    rope_scaling: _Rope | None = None  # transformers 4, with the next
    rope_theta: Positive = 10000.0
    rope_interleaved: Literal[False] = False

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self._head_size % 2 or self._head_size == 0:
            raise ValueError(f"rotary positions need an even head size, not {self._head_size}")
        return self

    def architecture(self) -> Architecture:
        rope = self.rope_scaling or self.rope_parameters or _Rope.model_validate({})
        rotary = _rotary(rope.rope_theta or self.rope_theta, self._head_size)
        biased = {"query", "key", "value", "attention_out"} if self.attention_bias else set()
        return Architecture(
            family="llama",
            vocab_size=self.vocab_size,
            context_length=self.max_position_embeddings,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self._head_size,
            feed_forward_width=self.intermediate_size,
            layers=(Attention(self._head_size**-0.5, rotary),) * self.num_hidden_layers,
            norm=Norm("rms", self.rms_norm_eps),
            activation=self.hidden_act,
            gated=True,
            learned_positions=False,
            tied=self.tie_word_embeddings,
            biased=frozenset(biased | {"gate", "up", "down"} if self.mlp_bias else biased),
        )


def _rotary(theta: float, size: int) -> Rotary:
    # Rounded to float32 at each step, as in training: a late position magnifies the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return Rotary(tuple((1 / periods).tolist()))
