"""Small GGUF files, written with the `gguf` package in the way of llama.cpp's converter."""

import json
import re
from dataclasses import dataclass, field

import gguf
import numpy as np

from tests.support import tiny

Type = gguf.GGMLQuantizationType


@dataclass
class Contents:
    architecture: str
    keys: dict  # without the architecture's name
    tensors: dict  # arrays, or pairs of bytes and their type
    general: dict = field(default_factory=dict)  # keys with their whole names

    def write(self, path, quantise=None, alignment=None, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        keys = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        add_keys(writer, vocabulary() | keys | self.general)
        for name, tensor in self.tensors.items():
            if quantise and is_matrix(name, tensor):
                tensor = blocks_of(tensor, quantise), quantise
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def blocks_of(tensor, kind):
    """As one row, since the package takes a few rows at a time."""
    return gguf.quantize(tensor.reshape(1, -1), kind).reshape(*tensor.shape[:-1], -1)


def is_matrix(name, tensor):
    is_small = re.search(r"ffn_gate_inp|conv1d|shortconv\.conv|bias|position_embd", name)
    return not isinstance(tensor, tuple) and tensor.ndim > 1 and not is_small


def add_keys(writer, keys):
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and 0 <= value < 2**32 else None
        if value is not None:
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))


def vocabulary():
    model = json.loads(tiny.byte_level_tokenizer())["model"]
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "token_type": [3] * len(tiny.SPECIALS) + [1] * (tiny.VOCAB - len(tiny.SPECIALS)),
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
    }
    template = {"tokenizer.chat_template": tiny.CHAT_TEMPLATE}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | template


def llama(seed=0):
    """Random, and made without PyTorch."""
    square = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (32, 32))
    layer = square | {"ffn_gate": (64, 32), "ffn_up": (64, 32), "ffn_down": (32, 64)}
    layer |= {"attn_norm": (32,), "ffn_norm": (32,)}
    shapes = {"token_embd": (tiny.VOCAB, 32), "output_norm": (32,)}
    shapes |= {f"blk.{index}.{name}": shape for index in (0, 1) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{n}.weight": np.float32(rng.normal(len(s) == 1, 0.25, s)) for n, s in shapes.items()
    }
    keys = {"block_count": 2, "embedding_length": 32, "attention.head_count": 4}
    return Contents("llama", keys | {"context_length": tiny.CONTEXT}, tensors)


def converted(model, architecture):
    """Of a model of transformers."""
    config = model.config.to_dict() | {"hidden_size": model.config.hidden_size}
    contents = Contents(architecture, _keys(config), {})
    number = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, contents.keys["block_count"])
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not config["tie_word_embeddings"]:
            for own, values in _parts(architecture, name, _changed(contents, name, tensor.numpy())):
                contents.tensors[names.get_name(own, (".weight", ".bias")) or own] = values
    contents.tensors |= _divisors(model, config)
    return contents


_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.sliding_window": ("sliding_window",),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.scale": ("attention_multiplier",),
    "attention.temperature_scale": ("llama_4_scaling_beta",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "use_parallel_residual": ("use_parallel_residual",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "shortconv.l_cache": ("conv_L_cache",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    "rope.freq_base": ("rope_theta",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "rope.scaling.yarn_beta_fast": ("beta_fast",),
    "rope.scaling.yarn_log_multiplier": ("mscale_all_dim",),
}


def _keys(config):
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    values = config | rope
    keys = {key: next((values[n] for n in own if n in values), None) for key, own in _KEYS.items()}
    keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    size = keys["attention.key_length"] or config["hidden_size"] // keys["attention.head_count"]
    kinds, family = config.get("layer_types", []), config["model_type"]
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") == "longrope":
        stretch = np.log(
            values["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
        amplitude = np.sqrt(1 + stretch / np.log(rope["original_max_position_embeddings"]))
        keys["rope.scaling.attn_factor"] = float(amplitude)
    if family in ("olmo3", "gemma4_text"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if family == "gemma4_text":
        full = next(iter(config["per_layer_config"].values()))
        heads = full.get("num_key_value_heads", 2), 2
        keys["attention.head_count_kv"] = [heads[kind == "sliding_attention"] for kind in kinds]
        for role in "key", "value":
            keys[f"attention.{role}_length_swa"] = size
            keys[f"attention.{role}_length"] = full["head_dim"]
    elif share := values.get("partial_rotary_factor"):
        keys["rope.dimension_count"] = int(size * share)
    if family == "lfm2":
        keys["attention.head_count_kv"] = [2 * (kind != "conv") for kind in kinds]
    if "linear_value_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * keys["ssm.time_step_rank"]
    return {key: value for key, value in keys.items() if value is not None}


def _divisors(model, config):
    ropes = config.get("rope_parameters") or {}
    if "short_factor" in ropes:
        kinds = "short", "long"
        return {f"rope_factors_{k}.weight": np.float32(ropes[f"{k}_factor"]) for k in kinds}
    rope = ropes.get("full_attention", ropes)
    if rope.get("rope_type") not in ("llama3", "proportional"):
        return {}
    name = "inv_freq" if rope is ropes else "full_attention_inv_freq"
    scaled = getattr(model.model.rotary_emb, name).numpy()
    plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": np.float32(plain / np.maximum(scaled, 1e-30))}


def _swapped(x, *sizes):
    """Of the rows, seen as [*sizes, rest], the last two of `sizes` change places."""
    return x.reshape(*sizes, -1).swapaxes(-2, -3).reshape(x.shape)


def _changed(contents, name, x):
    architecture, keys = contents.architecture, contents.keys
    is_paired = architecture in ("llama", "mistral3", "granite", "granitemoe", "smollm3")
    if is_paired and (match := re.search(r"([qk])_proj", name)):
        heads = keys["attention.head_count" if match[1] == "q" else "attention.head_count_kv"]
        return _swapped(x, heads, 2, len(x) // heads // 2)
    if "query_key_value" in name:
        return _swapped(x, keys["attention.head_count"], 3)
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        return x.T
    if "linear_attn" in name:
        return _with_heads_tiled(keys, name, x)
    if architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        return x + 1
    return x.squeeze() if "conv.conv" in name or "shared_expert_gate" in name else x


def _with_heads_tiled(keys, name, x):
    groups, size = keys["ssm.group_count"], keys["ssm.inner_size"]
    sizes = groups, keys["ssm.time_step_rank"] // groups
    if "in_proj_qkv" in name or "conv1d" in name:
        return np.concatenate([x[:-size], _swapped(x[-size:], *sizes)]).squeeze()
    if "out_proj" in name:
        return _swapped(x.T, *sizes).T
    return x if "norm" in name else _swapped(-np.exp(x) if "A_log" in name else x, *sizes)


_UNMAPPED = {
    r"(gate|router|router\.proj)\.(weight|bias)": r"ffn_gate_inp.\2",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
}


def _parts(architecture, name, x):
    """Names are left to the `gguf` package, where it has them."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(?:mlp\.|block_sparse_moe\.)?(.*)", name)
    layer, rest = match.groups() if match else ("", "")
    for pattern, own in _UNMAPPED.items():
        if match := re.fullmatch(pattern, rest):
            return [(f"blk.{layer}.{match.expand(own)}", x)]
    if not (match := re.fullmatch(r"experts\.(gate_up|down)_proj(_bias)?", rest)):
        return [(name, x)]
    roles, is_paired = match[1].split("_"), architecture == "gpt-oss"
    x = x.swapaxes(1, 2) if is_paired and not match[2] else x
    count, leaf = len(roles), "bias" if match[2] else "weight"
    parts = [x[:, i::count] for i in range(count)] if is_paired else np.split(x, count, 1)
    return [(f"blk.{layer}.ffn_{r}_exps.{leaf}", p) for r, p in zip(roles, parts, strict=True)]
