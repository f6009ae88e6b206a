"""BART: an encoder and a decoder with learned positions, and a norm after each block."""

from functools import partial
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from umbel.checkpoints.families.base import Family, Stored, head_size_of
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Size
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec
from umbel.model.weights import Tensor

POSITIONS = "encoder.embed_positions.weight", "decoder.embed_positions.weight"

_MATRICES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "attention_out": "out_proj"}
_NORM = NormSpec("layer", 1e-5, bias=True)
_FIRST_POSITION = 2


def _attention_places(stack: str, module: str) -> dict[str, Stored]:
    stem = f"{stack}.layers.{{}}.{module}"
    matrices = {role: Stored(f"{stem}.{name}") for role, name in _MATRICES.items()}
    return matrices | {"attention_norm": Stored(f"{stem}_layer_norm")}


def _stack(stack: str) -> dict[str, Stored]:
    return {
        "positions": Stored(f"{stack}.embed_positions"),
        "embedding_norm": Stored(f"{stack}.layernorm_embedding"),
        **_attention_places(stack, "self_attn"),
        "up": Stored(f"{stack}.layers.{{}}.fc1"),
        "down": Stored(f"{stack}.layers.{{}}.fc2"),
        "mlp_norm": Stored(f"{stack}.layers.{{}}.final_layer_norm"),
    }


class Bart(Family):
    prefix = "model."
    ignored = r"coder\.version$"
    copies: ClassVar[dict[str, str]] = {
        f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")
    }
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("shared"),
        **{f"encoder.{role}": place for role, place in _stack("encoder").items()},
        **_stack("decoder"),
        **{
            f"cross_{role}": at for role, at in _attention_places("decoder", "encoder_attn").items()
        },
        "head": Stored("lm_head"),
    }
    embedding_norm: ClassVar[NormSpec | None] = _NORM

    model_type: str = "bart"
    vocab_size: Size = 50265
    max_position_embeddings: Size = 1024
    d_model: Size = 1024
    encoder_layers: LayerCount = 12
    encoder_attention_heads: Size = 16
    encoder_ffn_dim: Size = 4096
    decoder_layers: LayerCount = 12
    decoder_attention_heads: Size = 16
    decoder_ffn_dim: Size = 4096
    activation_function: HubActivation = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True
    is_encoder_decoder: Literal[True] = True
    normalize_before: Literal[False] = False  # as in mBART and Pegasus, which once shared this type
    add_final_layer_norm: Literal[False] = False
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 2
    decoder_start_token_id: int | None = 2
    forced_eos_token_id: int | list[int] | None = 2
    force_bos_token_to_be_generated: bool = False  # how older files force the first token

    @model_validator(mode="after")
    def _forced_in_the_old_way(self) -> Self:
        if self.force_bos_token_to_be_generated and self.forced_bos_token_id is None:
            self.forced_bos_token_id = self.bos_token_id
        return self

    def architecture(self) -> Architecture:
        around = self._attention(self.encoder_attention_heads)
        behind = self._attention(self.decoder_attention_heads)
        reading = Layer(around(sees="all"), self._mlp(self.encoder_ffn_dim), _NORM, "post")
        cross = behind(sees="source")
        writing = Layer(behind(), self._mlp(self.decoder_ffn_dim), _NORM, "post", cross)
        return Architecture(
            family=self.model_type,
            vocab_size=self.vocab_size,
            context_length=self.max_position_embeddings,
            decoder=self._stack_of([writing] * self.decoder_layers),
            encoder=self._stack_of([reading] * self.encoder_layers),
            tied=self.tie_word_embeddings,
            head_bias=True,
        )

    def rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        shape = 1, self.vocab_size
        zeros = Tensor(shape, "float32", lambda *_: np.zeros(shape, np.float32))
        bias = tensors.pop("final_logits_bias", zeros)  # some savers leave buffers out
        if bias.shape != shape:
            raise ValueError(f"final_logits_bias has the shape {bias.shape}, not {shape}")
        row = Tensor(shape[1:], bias.dtype, lambda start, stop: bias.whole()[0, start:stop])
        return tensors | self._positions(tensors) | {"lm_head.bias": row}

    def _positions(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        count, found = self.max_position_embeddings, {}
        shape = _FIRST_POSITION + count, self.d_model
        for name in filter(tensors.__contains__, POSITIONS):
            if tensors[name].shape != shape:
                raise ValueError(f"{name} has the shape {tensors[name].shape}, not {shape}")
            found[name] = tensors[name].rows(_FIRST_POSITION, count)
        return found

    def _attention(self, heads: int) -> partial[Attention]:
        sizes = self.d_model, heads, heads, head_size_of(self.d_model, heads)
        return partial(Attention, *sizes, qkv_bias=True, out_bias=True)

    def _mlp(self, inner: int) -> Dense:
        return Dense(self.d_model, inner, self.activation_function, bias=True)

    def _stack_of(self, layers: list[Layer]) -> Stack:
        return Stack(
            self.d_model,
            layers,
            norm=None,
            learned_positions=self.max_position_embeddings,
            embedding_scale=self.d_model**0.5 if self.scale_embedding else 1.0,
            embedding_norm=self.embedding_norm,
        )
