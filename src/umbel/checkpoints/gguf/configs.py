"""Each of llama.cpp's architectures, as the hub's config that has the same arithmetic.

What a file does not say is as llama.cpp has it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from umbel.checkpoints.gguf.hparams import Hparams
from umbel.checkpoints.gguf.rope import rope_parameters, turned_share
from umbel.errors import CheckpointError

Config: TypeAlias = dict[str, Any]
_KV_HEADS = "attention.head_count_kv"


def as_hub_config(file: Hparams) -> Config:
    if file.name not in ARCHITECTURES:
        raise CheckpointError(
            f"The architecture {file.name[:80]!r} of {file.origin} is not supported. Use the "
            f"model's safetensors, or a GGUF file of these: {', '.join(ARCHITECTURES)}."
        )
    file.count_layers()
    if not (tokens := file.size("token_embd.weight", -2)):
        raise file.error("it has no matrix token_embd.weight, so it is not a whole model")
    shared = {"vocab_size": tokens, "tie_word_embeddings": "output.weight" not in file.tensors}
    config = shared | ARCHITECTURES[file.name](file)
    file.check_rest()
    return config


def _sizes(file: Hparams) -> Config:
    return {
        "max_position_embeddings": file.need("context_length", int),
        "num_hidden_layers": file.layers,
        "hidden_size": file.need("embedding_length", int),
        "num_attention_heads": file.for_all("attention.head_count", 0),
        "intermediate_size": file.size("ffn_down.weight", -1) or _expert_size(file),
    }


def _layout(file: Hparams, model_type: str, kv_heads: int = 0, **rope: Any) -> Config:
    """What all the families with Llama's layout share. `rope` has defaults for the file."""
    config = _sizes(file)
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    head_size = file.get("attention.key_length", config["hidden_size"] // heads)
    file.expect("attention.value_length", head_size)
    if model_type not in ("phi3", "qwen3_5_text"):  # which may turn only part of a head
        file.expect("rope.dimension_count", head_size)
    parameters = rope_parameters(file, context, **rope)
    return config | {
        "model_type": model_type,
        "num_key_value_heads": kv_heads or file.for_all(_KV_HEADS, heads),
        "head_dim": head_size,
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", 1e-6),
        "partial_rotary_factor": turned_share(file, head_size),
        "rope_parameters": parameters,
        "attention_bias": any(file.layers_with("attn_output.bias")),
        "mlp_bias": any(file.layers_with("ffn_down.bias")),
        "sliding_window": None,
    }


def _expert_size(file: Hparams) -> int | None:
    return file.size("ffn_down_exps.weight", -1) or file.size("ffn_down.0.weight", -1)


def _experts(file: Hparams) -> Config:
    return {
        "num_experts": file.need("expert_count", int),
        "num_experts_per_tok": file.for_all("expert_used_count", 0),
        "moe_intermediate_size": _expert_size(file),
    }


def _windows(file: Hparams, period: int, window: int = 0) -> Config:
    window = file.get("attention.sliding_window", window)
    slides = file.pattern("attention.sliding_window_pattern", period)
    kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return {"sliding_window": window or 1, "layer_types": kinds}  # with none, no layer uses it


def _with_rope_by_layer(file: Hparams, config: Config, theta: float | None = None) -> Config:
    """Layers with a window are never scaled."""
    full = config["rope_parameters"]
    near = {"rope_theta": file.get("rope.freq_base_swa", theta or float(full["rope_theta"]))}
    return config | {"rope_parameters": {"full_attention": full, "sliding_attention": near}}


def _gpt2(file: Hparams) -> Config:
    names = "n_positions", "n_layer", "n_embd", "n_head", "n_inner"
    return dict(zip(names, _sizes(file).values(), strict=True)) | {
        "model_type": "gpt2",
        "layer_norm_epsilon": file.need("attention.layer_norm_epsilon", float),
    }


def _gpt_neox(file: Hparams) -> Config:
    config = _sizes(file)
    return config | {
        "model_type": "gpt_neox",
        "layer_norm_eps": file.need("attention.layer_norm_epsilon", float),
        "use_parallel_residual": file.need("use_parallel_residual", bool),
        "rotary_pct": turned_share(file, config["hidden_size"] // config["num_attention_heads"]),
        "rope_parameters": rope_parameters(file, config["max_position_embeddings"]),
        "attention_bias": any(file.layers_with("attn_output.bias")),
    }


def _llama(file: Hparams) -> Config:
    """Mistral and Mixtral too. llama.cpp's converter leaves their windows out."""
    window = {"sliding_window": file.get("attention.sliding_window", 0) or None}
    if _expert_size(file):
        return _layout(file, "mixtral") | _experts(file) | window
    return _layout(file, "mistral" if window["sliding_window"] else "llama") | window


def _mistral3(file: Hparams) -> Config:
    config = _layout(file, "ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = file.get("attention.temperature_scale", 0.0)
    return config


def _granite(file: Hparams) -> Config:
    file.expect("rope.scaling.finetuned", True)  # here it is the switch for RoPE
    config = _layout(file, "granite")
    if _expert_size(file):
        config |= _experts(file) | {"model_type": "granitemoe"}
    return config | {
        "embedding_multiplier": file.get("embedding_scale", 0.0) or 1,
        "attention_multiplier": file.get("attention.scale", 0.0)
        or max(config["head_dim"], 1) ** -0.5,
        "residual_multiplier": file.get("residual_scale", 0.0) or 1,
        "logits_scaling": file.need("logit_scale", float),
    }


def _smollm3(file: Hparams) -> Config:
    return _layout(file, "smollm3") | {"no_rope_layers": file.pattern("attention.rope_pattern", 4)}


def _phi3(file: Hparams) -> Config:
    config = _layout(file, "phi3")
    if config["rope_parameters"]["rope_type"] == "yarn":  # which the hub's Phi-3 takes for longrope
        raise file.error("rope.scaling.type is yarn, which is not implemented for phi3")
    trained = config["rope_parameters"]["original_max_position_embeddings"]
    window = file.get("attention.sliding_window", 0) or None
    return config | {"original_max_position_embeddings": trained, "sliding_window": window}


def _olmo(file: Hparams) -> Config:
    config, windows = _layout(file, "olmo2"), _windows(file, 4)
    if "sliding_attention" not in windows["layer_types"]:
        return config
    return _with_rope_by_layer(file, config | windows | {"model_type": "olmo3"})


def _qwen3_moe(file: Hparams) -> Config:
    dense = [index for index, has in enumerate(file.layers_with("ffn_down.weight")) if has]
    own = {"norm_topk_prob": file.get("expert_weights_norm", True), "mlp_only_layers": dense}
    return _layout(file, "qwen3_moe") | _experts(file) | own


def _qwen35(file: Hparams) -> Config:
    heads, attends = file.for_all("ssm.time_step_rank", 0), file.layers_with("attn_q_norm.weight")
    config = _layout(file, "qwen3_5_text") | {
        "layer_types": ["full_attention" if each else "linear_attention" for each in attends],
        "linear_num_value_heads": heads,
        "linear_num_key_heads": file.need("ssm.group_count", int),
        "linear_key_head_dim": file.need("ssm.state_size", int),
        "linear_value_head_dim": file.need("ssm.inner_size", int) // heads,
        "linear_conv_kernel_dim": file.need("ssm.conv_kernel", int),
        "tiled_value_heads": file.get("ssm.v_head_reordered", True),
    }
    if not _expert_size(file):
        return config
    shared = {"shared_expert_intermediate_size": file.size("ffn_down_shexp.weight", -1)}
    return config | _experts(file) | shared | {"model_type": "qwen3_5_moe_text"}


def _gemma(file: Hparams, config: Config, layers_of_27b: int) -> Config:
    """The largest alone scales its scores by the width over the heads, which no key says."""
    is_27b = file.layers == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": size}


def _gemma2(file: Hparams) -> Config:
    config = _gemma(file, _layout(file, "gemma2"), 46) | _windows(file, 2, 4096)
    file.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "attn_logit_softcapping": file.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(file: Hparams) -> Config:
    # Ollama's converter leaves out the scaling of the models that also see images.
    factor = 8.0 if file.has("vision.block_count") else 1.0
    config = _gemma(file, _layout(file, "gemma3_text", theta=1e6, factor=factor), 62)
    cap = {"final_logit_softcapping": file.get("final_logit_softcapping", 0.0) or None}
    return _with_rope_by_layer(file, config, 1e4) | _windows(file, 6) | cap


def _gemma4(file: Hparams) -> Config:
    if not file.has(_KV_HEADS) or "rope_freqs.weight" not in file.tensors:
        raise file.error(f"{_KV_HEADS} or rope_freqs.weight is missing")
    kv_heads, near_size = file.by_layer(_KV_HEADS, 0), file.need("attention.key_length_swa", int)
    file.expect("attention.value_length_swa", near_size)
    file.expect("rope.dimension_count_swa", near_size)
    config = _layout(file, "gemma4_text", max(*kv_heads, 1), theta=1e6)
    config = _with_rope_by_layer(file, config, 1e4) | _windows(file, 6)
    sizes = [
        config["head_dim"] if k == "full_attention" else near_size for k in config["layer_types"]
    ]
    own = zip(file.layers_with("attn_k.weight"), file.layers_with("attn_v.weight"), strict=True)
    last = file.size(f"blk.{file.layers - 1}.ffn_down.weight", -1)
    config |= {
        "per_layer_config": {
            index: {"head_dim": size, "num_key_value_heads": heads}
            for index, (size, heads) in enumerate(zip(sizes, kv_heads, strict=True))
        },
        "attention_k_eq_v": (True, False) in own,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": last != config["intermediate_size"],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.size("per_layer_token_embd.weight", -2) or 0,
        "final_logit_softcapping": file.get("final_logit_softcapping", 0.0) or None,
    }
    if not _expert_size(file):
        return config
    config |= _experts(file)
    return config | {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}


def _gpt_oss(file: Hparams) -> Config:
    config = _layout(file, "gpt_oss", kind="yarn", trained=4096, truncate=False)
    file.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | _experts(file) | _windows(file, 2) | {"attention_bias": True}


def _lfm2(file: Hparams) -> Config:
    config, convolves = _layout(file, "lfm2"), file.layers_with("shortconv.conv.weight")
    return config | {
        "norm_eps": config.pop("rms_norm_eps"),
        "layer_types": ["conv" if each else "full_attention" for each in convolves],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.need("shortconv.l_cache", int),
        "conv_bias": any(file.layers_with("shortconv.conv.bias")),
    }


# By general.architecture. gptoss and olmo3 are Ollama's.
ARCHITECTURES: dict[str, Callable[[Hparams], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "gptoss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "olmo3": _olmo,
    "phi3": _phi3,
    "qwen2": partial(_layout, model_type="qwen2"),
    "qwen3": partial(_layout, model_type="qwen3"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": partial(_layout, model_type="qwen3_vl_text"),
    "qwen3vlmoe": _qwen3_moe,
    "smollm3": _smollm3,
}
