"""GPT-Neo: unscaled attention, in global and local layers."""

from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Family, Stored, head_size_of
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.checkpoints.families.gpt2 import Gpt2
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec


class GptNeo(Family):
    prefix = Gpt2.prefix
    ignored = r"\.attention\.(masked_)?bias$"
    places: ClassVar[dict[str, Stored]] = {
        **{role: Stored(place.name) for role, place in Gpt2.places.items()},  # none is transposed
        "query": Stored("h.{}.attn.attention.q_proj"),
        "key": Stored("h.{}.attn.attention.k_proj"),
        "value": Stored("h.{}.attn.attention.v_proj"),
        "attention_out": Stored("h.{}.attn.attention.out_proj"),
    }

    vocab_size: Size = 50257
    max_position_embeddings: Size = 2048
    hidden_size: Size = 2048
    intermediate_size: Size | None = None
    num_layers: LayerCount = 24
    num_heads: Size = 16
    # Patterns of layers, each with how often it repeats.
    attention_types: tuple[tuple[tuple[Literal["global", "local"], ...], LayerCount], ...] = (
        (("global", "local"), 12),
    )
    window_size: Size = 256
    activation_function: HubActivation = "gelu_tanh"
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = True

    def architecture(self) -> Architecture:
        kinds = [kind for pattern, repeats in self.attention_types for kind in pattern * repeats]
        if len(kinds) != self.num_layers:
            raise ValueError(f"attention_types has {len(kinds)} layers, unlike num_layers")
        size, heads, context = self.hidden_size, self.num_heads, self.max_position_embeddings
        sizes = size, heads, heads, head_size_of(size, heads)
        mixers = {
            "global": Attention(*sizes, scale=1.0, out_bias=True),
            "local": Attention(*sizes, scale=1.0, out_bias=True, window=self.window_size),
        }
        mlp = Dense(size, self.intermediate_size or 4 * size, self.activation_function, bias=True)
        norm = NormSpec("layer", self.layer_norm_epsilon, bias=True)
        layers = [Layer(mixers[kind], mlp, norm) for kind in kinds]
        decoder = Stack(size, layers, norm, learned_positions=context)
        return Architecture("gpt_neo", self.vocab_size, context, decoder, self.tie_word_embeddings)
