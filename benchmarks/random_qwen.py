"""A model with the shape of Qwen3.5-0.8B's text part, and random weights. Run it with a folder."""

import sys
from pathlib import Path

import torch
import transformers

from benchmarks.tiny import byte_tokenizer

_CONFIG = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}


def write(folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_CONFIG)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    # As large as the model's vocabulary, so that an engine has to choose among all of it.
    byte_tokenizer(config.vocab_size).save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
