"""Tiny configs of the families that depart from a Llama layer, at odd sizes."""

import transformers

from tests.support import hub_models


def llama_like(kind, **changes):
    """None beside a transformers that is too old for it."""
    return hub_models.llama_like(kind, **changes) if kind in transformers.CONFIG_MAPPING else None


WINDOW = {"sliding_window": 9}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
_DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "rms_norm_eps": 1e-3,  # a head that recalls almost nothing would have its rounding magnified
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
}
_GEMMA4 = WINDOW | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "head_dim": 10,
    "global_head_dim": 24,
    "pad_token_id": 2,
    "vocab_size_per_layer_input": 351,
}
_SHORT = {"short_factor": [1.0, 1.7, 3.0], "long_factor": [9.0] * 3, "rope_theta": 90.0}

DENSE = {
    "smollm3": llama_like("smollm3", no_rope_layer_interval=2),
    "smollm3, window": llama_like(
        "smollm3", no_rope_layers=[0, 1, 1], use_sliding_window=True, **WINDOW
    ),
    "granite": llama_like("granite", attention_bias=True, mlp_bias=True, **_GRANITE),
    "olmo2": llama_like("olmo2"),
    "olmo3": llama_like(
        "olmo3",
        num_hidden_layers=5,
        max_position_embeddings=160,
        rope_parameters={
            "full_attention": _YARN | {"rope_theta": 90.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
        },
        **WINDOW,
    ),
    "gemma2": llama_like(
        "gemma2",
        head_dim=10,
        query_pre_attn_scalar=7,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        **WINDOW,
    ),
    "phi3, longrope": llama_like(
        "phi3",
        hidden_size=48,
        max_position_embeddings=900,
        original_max_position_embeddings=90,
        partial_rotary_factor=0.75,
        rope_parameters={"rope_type": "longrope", **_SHORT},
    ),
    "ministral3": llama_like("ministral3", head_dim=10),
    "gemma4": llama_like(
        "gemma4_text",
        hidden_size_per_layer_input=7,
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        final_logit_softcapping=3.0,
        **_GEMMA4,
    ),
}
EXPERTS = {
    "granitemoe": llama_like("granitemoe", num_local_experts=7, num_experts_per_tok=3, **_GRANITE),
    "mixtral": llama_like("mixtral", num_local_experts=5, **WINDOW),
    "qwen3_moe": llama_like("qwen3_moe", norm_topk_prob=True, mlp_only_layers=[1], **_EXPERTS),
    "qwen3_moe, sparse": llama_like("qwen3_moe", decoder_sparse_step=2, head_dim=10, **_EXPERTS),
    "gpt_oss": llama_like("gpt_oss", head_dim=10, num_local_experts=7, **WINDOW),
    "gemma4, experts": llama_like(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=19,
        **_GEMMA4,
    ),
}
RECURRENT = {
    "qwen3_5": llama_like("qwen3_5_text", **_DELTA),
    "qwen3_5_moe": llama_like(
        "qwen3_5_moe_text", shared_expert_intermediate_size=13, **_DELTA, **_EXPERTS
    ),
    "lfm2": llama_like("lfm2", full_attn_idxs=[1], block_multiple_of=5),
    "lfm2, biases": llama_like(
        "lfm2", full_attn_idxs=[0], conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False
    ),
}
DECODERS = {name: config for name, config in (DENSE | EXPERTS | RECURRENT).items() if config}


def wrapped(kind):
    """A multimodal model, around one of the configs above."""
    sizes = {"hidden_size": 8, "intermediate_size": 8}
    tower = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    qwen_tower = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 36}
    axes = {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [2, 2, 1]}
    text, vision = {
        "gemma3": (llama_like("gemma3_text", head_dim=10, **WINDOW), tower),
        "gemma4": (DENSE["gemma4"], tower | {"num_key_value_heads": 2}),
        "mistral3": (llama_like("mistral", head_dim=10), tower),
        "qwen3_5": (RECURRENT["qwen3_5"], qwen_tower),
        "qwen3_5_moe": (RECURRENT["qwen3_5_moe"], qwen_tower),
        "qwen3_vl": (
            llama_like("qwen3_vl_text", head_dim=10, rope_parameters=axes),
            qwen_tower | {"deepstack_visual_indexes": [0]},
        ),
    }[kind]
    return transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), vision_config=vision)
