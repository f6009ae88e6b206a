"""A tiny config for each of llama.cpp's architectures, at widths that its blocks divide.

They keep to what a GGUF file can say.
"""

from tests.support import decoders, hub_models
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.model.quantised import BLOCKS, Quantised
from umbel.options import LoadOptions

WINDOW = decoders.WINDOW
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [1, 1, 0]},
}
_GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "pad_token_id": 2,
    "vocab_size_per_layer_input": 351,
}


def like(kind="llama", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4}
    return decoders.llama_like(kind, **sizes | {"num_hidden_layers": 2} | changes)


def rope(kind, **settings):
    trained = {"original_max_position_embeddings": 100} if kind in ("yarn", "llama3") else {}
    return {"rope_type": kind, "rope_theta": 90.0, "factor": 4.0, **trained, **settings}


def scaled(family, kind, **settings):
    return like(
        family, head_dim=16, max_position_embeddings=400, rope_parameters=rope(kind, **settings)
    )


def gemma(kind, layers, size=16, **changes):
    changes |= WINDOW | {"head_dim": 16, "query_pre_attn_scalar": size}
    return like(kind, num_hidden_layers=layers, **changes)


_GPT2 = hub_models.gpt2(n_ctx=99)
_GPT2.update({"n_embd": 32, "n_head": 4, "n_layer": 2})
_NEAR = {"rope_type": "default", "rope_theta": 90.0}
_LONG = {"short_factor": [1.0, 1.7, 3.0], "long_factor": [9.0] * 3, "rope_theta": 90.0}
_ALL = {
    "gpt2": _GPT2,
    "gptneox": like("gpt_neox", rotary_pct=0.5),
    "llama": like(num_key_value_heads=2, attention_bias=True, mlp_bias=True, rms_norm_eps=0.05),
    "llama, tied": like(head_dim=24, tie_word_embeddings=True),
    "llama, linear": scaled("llama", "linear"),
    "llama, llama3": scaled("llama", "llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "llama, mistral": like("mistral", sliding_window=None),
    "llama, mixtral": like("mixtral", num_local_experts=5),
    "mistral3": scaled(
        "ministral3",
        "yarn",
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.1,
        beta_fast=8.0,
    ),
    "granite": like("granite", **_GRANITE),
    "granitemoe": like("granitemoe", num_local_experts=5, **_GRANITE),
    "smollm3": like("smollm3", num_hidden_layers=5),
    "phi3": like("phi3", **WINDOW),
    "phi3, longrope": like(
        "phi3",
        max_position_embeddings=900,
        original_max_position_embeddings=300,
        partial_rotary_factor=0.75,
        rope_parameters={"rope_type": "longrope", **_LONG},
    ),
    "olmo2": like("olmo2"),
    "olmo2, olmo3": like(
        "olmo3",
        layer_types=["full_attention", "sliding_attention"],
        max_position_embeddings=400,
        rope_parameters={"full_attention": rope("yarn"), "sliding_attention": _NEAR},
        **WINDOW,
    ),
    "qwen2": like("qwen2"),
    "qwen3": scaled("qwen3", "yarn"),
    "qwen3moe": like("qwen3_moe", norm_topk_prob=True, **_EXPERTS),
    "qwen35": like("qwen3_5_text", **_DELTA),
    "qwen35moe": like("qwen3_5_moe_text", shared_expert_intermediate_size=64, **_DELTA, **_EXPERTS),
    "gemma2": gemma("gemma2", 3, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3": gemma(
        "gemma3_text",
        7,
        rope_parameters={
            "full_attention": rope("linear", rope_theta=500.0),
            "sliding_attention": _NEAR,
        },
    ),
    "gemma4": like(
        "gemma4_text",
        hidden_size_per_layer_input=32,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=3.0,
        **_GEMMA4,
    ),
    "gemma4, experts": like(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=32,
        **_GEMMA4,
    ),
    "gpt-oss": like("gpt_oss", head_dim=16, num_local_experts=5, **WINDOW),
    "lfm2": like("lfm2", full_attn_idxs=[1], block_multiple_of=32),
}
# A name starts with the architecture's.
MODELS = {name: config for name, config in _ALL.items() if config}


def assert_packed(source):
    """No weight that the file has in blocks has left them."""
    checkpoint = open_checkpoint(str(source), LoadOptions())
    quantised = {name: t for name, t in checkpoint.weights.items() if t.dtype in BLOCKS}
    assert [name for name, t in quantised.items() if not isinstance(t, Quantised)] == []
    assert checkpoint.dtype in BLOCKS
    return checkpoint
