"""Tiny random models and tokenizers, written as the hub's files."""

import json
from functools import cache
from itertools import product

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXT = (
    "An umbel is a flower head whose stalks all spring from one point. Once upon a time there "
    "was a small engine that read a prompt once, and grew many continuations from it. 10, 11, 12. "
    "The user asks and the assistant answers. Café au lait, naïve résumé, 猫 and 🦉 sit together."
)
VOCAB = 351
CONTEXT = 320
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SPECIALS = ["<s>", "</s>", "<|turn|>"]
BOS, EOS, TURN = range(3)


@cache
def byte_level_tokenizer():
    """As GPT-2's: it adds no BOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


@cache
def sentencepiece_tokenizer():
    """As Llama 2's: ▁ for spaces, a leading space, byte fallback, and BOS."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghilmnoprstuO."]
    merges = [("▁", letter) for letter in "atuO"] + [("o", "n"), ("▁t", "i"), ("m", "e")]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def write_tokenizer(folder, tokenizer=byte_level_tokenizer, chat_template=CHAT_TEMPLATE):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer(), encoding="utf-8")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_llama(folder, tokenizer=byte_level_tokenizer, vocab=VOCAB):
    """No size is a multiple of a vector."""
    width, inner, heads, kv_heads, head_size, layers = 42, 75, 6, 2, 22, 2
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (heads * head_size, width),
        "self_attn.k_proj": (kv_heads * head_size, width),
        "self_attn.v_proj": (kv_heads * head_size, width),
        "self_attn.o_proj": (width, heads * head_size),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocab, width), "norm": (width,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    write_tokenizer(folder, tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_lora(folder, rank=4):
    """For that Llama, as PEFT saves it."""
    shapes = {"self_attn.q_proj": (132, 42), "self_attn.v_proj": (44, 42)}
    shapes |= {"mlp.up_proj": (75, 42), "mlp.down_proj": (42, 75)}
    rng, tensors = np.random.default_rng(rank), {}
    for layer, (name, (outputs, inputs)) in product(range(2), shapes.items()):
        for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
            tensors[key] = rng.normal(0, 0.25, shape).astype(np.float32)
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()
