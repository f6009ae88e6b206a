"""GPT-2."""

from typing import ClassVar, Literal

from umbel.checkpoints.families.base import Family, Stored, head_size_of
from umbel.checkpoints.families.fields import HubActivation, LayerCount, Positive, Size
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec


class Gpt2(Family):
    prefix = "transformer."
    ignored = r"\.attn\.(masked_)?bias$"
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("wte"),
        "positions": Stored("wpe"),
        "attention_norm": Stored("h.{}.ln_1"),
        **dict.fromkeys(("query", "key", "value"), Stored("h.{}.attn.c_attn", transposed=True)),
        "attention_out": Stored("h.{}.attn.c_proj", transposed=True),
        "mlp_norm": Stored("h.{}.ln_2"),
        "up": Stored("h.{}.mlp.c_fc", transposed=True),
        "down": Stored("h.{}.mlp.c_proj", transposed=True),
        "final_norm": Stored("ln_f"),
        "head": Stored("lm_head"),
    }

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: HubActivation = "gelu_tanh"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    def architecture(self, *, bias: bool = True) -> Architecture:
        size, heads = self.n_embd, self.n_head
        head_size = head_size_of(size, heads)
        scale = head_size**-0.5 if self.scale_attn_weights else 1.0
        norm = NormSpec("layer", self.layer_norm_epsilon, bias)
        mlp = Dense(size, self.n_inner or 4 * size, self.activation_function, bias=bias)
        layers = []
        for count in range(1, self.n_layer + 1):
            own = scale / count if self.scale_attn_by_inverse_layer_idx else scale
            attention = Attention(size, heads, heads, head_size, own, qkv_bias=bias, out_bias=bias)
            layers.append(Layer(attention, mlp, norm))
        decoder = Stack(size, layers, norm, learned_positions=self.n_positions)
        tied = self.tie_word_embeddings
        return Architecture("gpt2", self.vocab_size, self.n_positions, decoder, tied)
