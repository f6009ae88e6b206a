"""T5 and Flan-T5: an encoder and a decoder, with learned biases in place of positions."""

import math
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from umbel.checkpoints.families.base import Conventions, Family, Stored
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.errors import UnsupportedError
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention, PositionBias
from umbel.model.mlp import Dense
from umbel.model.ops import Activation, NormSpec

_MATRICES = {"query": "q", "key": "k", "value": "v", "attention_out": "o"}


def _stack(stack: str, mlp_at: int) -> dict[str, Stored]:
    attention = f"{stack}.block.{{}}.layer.0"
    mlp = f"{stack}.block.{{}}.layer.{mlp_at}"
    return {
        "position_bias": Stored(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"),
        "attention_norm": Stored(f"{attention}.layer_norm"),
        **{role: Stored(f"{attention}.SelfAttention.{name}") for role, name in _MATRICES.items()},
        "mlp_norm": Stored(f"{mlp}.layer_norm"),
        "gate": Stored(f"{mlp}.DenseReluDense.wi_0"),
        "up": Stored(f"{mlp}.DenseReluDense.wi_1"),
        "down": Stored(f"{mlp}.DenseReluDense.wo"),
        "final_norm": Stored(f"{stack}.final_layer_norm"),
    }


class T5(Family):
    ignored = r"EncDecAttention\.relative_attention_bias"
    conventions = Conventions(any_length=True)
    copies: ClassVar[dict[str, str]] = {
        f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")
    }
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("shared"),
        **{f"encoder.{role}": place for role, place in _stack("encoder", 1).items()},
        **_stack("decoder", 2),
        "cross_attention_norm": Stored("decoder.block.{}.layer.1.layer_norm"),
        **{
            f"cross_{role}": Stored(f"decoder.block.{{}}.layer.1.EncDecAttention.{name}")
            for role, name in _MATRICES.items()
        },
        "head": Stored("lm_head"),
    }

    model_type: str = "t5"
    vocab_size: Size = 32128
    n_positions: Size = 512
    d_model: Size = 512
    d_kv: Size = 64
    d_ff: Size = 2048
    num_layers: LayerCount = 6
    num_decoder_layers: LayerCount | None = None
    num_heads: Size = 8
    relative_attention_num_buckets: Annotated[int, Field(ge=4, le=4096)] = 32
    relative_attention_max_distance: Annotated[int, Field(ge=1, le=65536)] = 128
    layer_norm_epsilon: Positive = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: HubActivation | None = None
    is_gated_act: bool | None = None
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None  # transformers 4 scales a tied head's input
    decoder_start_token_id: int | None = 0

    @property
    def _gated(self) -> bool:
        given = self.is_gated_act
        return self.feed_forward_proj.startswith("gated-") if given is None else given

    @property
    def _scales_output(self) -> bool:
        given = self.scale_decoder_outputs
        return self.tie_word_embeddings if given is None else given

    def place_of(self, name: str) -> Stored:
        place = super().place_of(name)
        return place if self._gated else Stored(place.name.replace(".wi_1.", ".wi."))

    def architecture(self) -> Architecture:
        size, norm = self.d_model, NormSpec("rms", self.layer_norm_epsilon)
        attention = partial(Attention, size, self.num_heads, self.num_heads, self.d_kv, scale=1.0)
        behind = PositionBias("position_bias", self._buckets("past"))
        around = PositionBias("encoder.position_bias", self._buckets("all"))
        # T5 was trained in bfloat16, which has the range of float32.
        activation = self.dense_act_fn or self._activation()
        mlp = Dense(size, self.d_ff, activation, self._gated, wide=True)
        writing = Layer(attention(position_bias=behind), mlp, norm, cross=attention(sees="source"))
        reading = Layer(attention(position_bias=around, sees="all"), mlp, norm)
        return Architecture(
            family=self.model_type,
            vocab_size=self.vocab_size,
            context_length=self.n_positions,
            decoder=Stack(size, [writing] * (self.num_decoder_layers or self.num_layers), norm),
            encoder=Stack(size, [reading] * self.num_layers, norm),
            tied=self.tie_word_embeddings,
            output_scale=size**-0.5 if self._scales_output else 1.0,
        )

    def _activation(self) -> Activation:
        name = self.feed_forward_proj
        if name == "gated-gelu":
            return "gelu_tanh"
        try:
            return TypeAdapter[Activation](HubActivation).validate_python(
                name.removeprefix("gated-")
            )
        except ValidationError:
            raise UnsupportedError(
                f"Umbel does not implement {name!r} in feed_forward_proj"
            ) from None

    def _buckets(self, sees: Literal["past", "all"]) -> tuple[int, ...]:
        """Near distances have a bucket each, and far ones share buckets that widen."""
        count = self.relative_attention_num_buckets // (2 if sees == "all" else 1)
        exact, reach = count // 2, self.relative_attention_max_distance
        if reach <= exact:
            raise ValueError("relative_attention_max_distance is too small for the buckets")
        # In float32, as in training: some distances lie right on a border.
        ratios = np.log(np.arange(exact, reach + 1, dtype=np.float32) / exact)
        far = exact + (ratios / math.log(reach / exact) * (count - exact)).astype(int)
        behind = [*range(exact), *np.minimum(far, count - 1).tolist(), count - 1]
        ahead = [count + bucket if sees == "all" else 0 for bucket in behind[1:]]
        return (*reversed(behind), *ahead)
