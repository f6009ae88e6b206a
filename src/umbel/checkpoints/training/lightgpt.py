"""LightGPT's checkpoint.pt: no positions, no biases, and an ungated SiLU."""

from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from umbel.checkpoints.families import parse_config
from umbel.checkpoints.families.base import Conventions, Stored, TokenIds, head_size_of
from umbel.checkpoints.families.fields import LayerCount, Size
from umbel.checkpoints.named_tokenizers import open_tiktoken
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.training.base import TrainingConfig
from umbel.checkpoints.weight_files import Contents
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec


class LightGpt(TrainingConfig):
    conventions = Conventions(slides=True, parse_special=False, any_length=True)
    places: ClassVar[dict[str, Stored]] = {
        "embedding": Stored("token_embeddings"),
        "attention_norm": Stored("body.{}.norm1"),
        **dict.fromkeys(("query", "key", "value"), Stored("body.{}.attention.in_proj_")),
        "attention_out": Stored("body.{}.attention.out_proj"),
        "mlp_norm": Stored("body.{}.norm2"),
        "up": Stored("body.{}.mlp.layers.0"),
        "down": Stored("body.{}.mlp.layers.2"),
        "final_norm": Stored("output_norm"),
        "head": Stored("output_layer"),
    }

    vocabulary_size: Size
    embedding_dimensions: Size
    num_heads: Size
    num_layers: LayerCount
    feed_forward_ratio: Size = 4
    eos_index: int | None = None

    def architecture(self) -> Architecture:
        size, heads = self.embedding_dimensions, self.num_heads
        norm = NormSpec("rms", float(np.finfo(np.float32).eps))
        attention = Attention(size, heads, heads, head_size_of(size, heads))
        layer = Layer(attention, Dense(size, self.feed_forward_ratio * size, "silu"), norm)
        decoder = Stack(size, [layer] * self.num_layers, norm)
        context = 1024  # it stores none, and this is what its scripts use
        return Architecture("lightgpt", self.vocabulary_size, context, decoder, tied=True)


def open_lightgpt(path: Path, contents: Contents) -> SavedModel:
    config = parse_config(LightGpt, contents.fields["model_args"], path)
    tokenizer = partial(open_tiktoken, str(contents.fields.get("token_encoding", "r50k_base")))
    ids = TokenIds(eos_token_id=config.eos_index)
    return saved_model(path, config, contents.tensors, tokenizer, token_ids=ids)
