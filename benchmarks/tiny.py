"""A model too small to matter, so that what is left of a step is the engine's own time."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, _WIDTH = 256, 16
_MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


def byte_tokenizer(size: int = VOCABULARY) -> Tokenizer:
    """Text becomes its bytes. Any further tokens are numbers, which only a model can make."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map(str, range(VOCABULARY, size))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return tokenizer


def write(folder: Path) -> None:
    """A Llama of one layer and one head, whose tokens are bytes."""
    folder.mkdir(parents=True)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {f"layers.0.{name}": (_WIDTH, _WIDTH) for name in _MATRICES}
    shapes |= {f"layers.0.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
    shapes |= {"norm": (_WIDTH,), "embed_tokens": (VOCABULARY, _WIDTH)}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
