"""Every family on a tiny random model, against transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPTNeoConfig

import umbel
from tests.support import oracle, tiny
from tests.support.decoders import DECODERS
from tests.support.hub_models import IDS, assert_same, gpt2, llama_like, save, t5
from tests.support.refusals import refusal

llama = llama_like


def scaled(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 90.0, "factor": 4.0, **settings}
    return llama(head_dim=18, max_position_embeddings=160, rope_parameters=rope)


def gemma(**changes):
    settings = {"head_dim": 10, "sliding_window": 9, "query_pre_attn_scalar": 30}
    return llama_like("gemma3_text", **settings | changes)


def neo(**changes):
    sizes = {"hidden_size": 35, "num_heads": 5, "num_layers": 4, "max_position_embeddings": 99}
    return GPTNeoConfig(vocab_size=tiny.VOCAB, window_size=9, **sizes | changes)


TRAINED = {"original_max_position_embeddings": 40}
CONFIGS = {
    "llama": llama(),
    "llama, grouped and tied": llama(num_key_value_heads=2, head_dim=18, tie_word_embeddings=True),
    "llama, attention biases": llama(attention_bias=True, rms_norm_eps=0.05),
    "llama, mlp biases": llama(mlp_bias=True, hidden_act="gelu", num_key_value_heads=1),
    "llama, theta": llama(rope_parameters={"rope_type": "default", "rope_theta": 77.0}),
    "gpt2": gpt2(),
    "gpt2, untied": gpt2(tie_word_embeddings=False, n_inner=13, activation_function="relu"),
    "gpt2, scaled by layer": gpt2(scale_attn_by_inverse_layer_idx=True, activation_function="gelu"),
    "gpt2, unscaled": gpt2(scale_attn_weights=False, layer_norm_epsilon=0.05),
    "linear": scaled("linear"),
    "llama3": scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED),
    "yarn": scaled("yarn", **TRAINED),
    "yarn, tuned": scaled("yarn", beta_fast=4.0, beta_slow=0.5, truncate=False, **TRAINED),
    "yarn, mscale": scaled("yarn", mscale=2.0, mscale_all_dim=0.5, **TRAINED),
    "yarn, amplitude": scaled("yarn", attention_factor=0.8, **TRAINED),
    "mistral": llama_like("mistral", sliding_window=9),
    "mistral, no window": llama_like("mistral", sliding_window=None, head_dim=10),
    "qwen2": llama_like("qwen2", sliding_window=9, max_window_layers=1),
    "qwen2, window": llama_like(
        "qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1
    ),
    "qwen3": llama_like("qwen3", head_dim=10, tie_word_embeddings=True),
    "qwen3, biases": llama_like("qwen3", attention_bias=True),
    "gemma3": gemma(num_hidden_layers=7),
    "gemma3, scaled": gemma(
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
    ),
    "phi3": llama_like("phi3", sliding_window=9),
    "phi3, partial": llama_like("phi3", hidden_size=48, partial_rotary_factor=0.75),
    "gpt_neo": neo(attention_types=[[["global", "local"], 2]]),
    "gpt_neo, pattern": neo(attention_types=[[["local"], 3], [["global"], 1]], intermediate_size=9),
    "gpt_neox": llama_like("gpt_neox", hidden_size=48),
    "gpt_neox, serial": llama_like(
        "gpt_neox", rotary_pct=1.0, use_parallel_residual=False, attention_bias=False
    ),
    "t5": t5(),
    "t5, gated": t5(
        feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=3
    ),
    "t5, silu": t5(feed_forward_proj="gated-silu", layer_norm_epsilon=0.05),
    **DECODERS,
}
# What transformers 4 wrote in place of rope_parameters and layer_types.
AS_VERSION_4 = {
    "llama, theta": {"rope_theta": 77, "rope_scaling": None},
    "linear": {"rope_theta": 90, "rope_scaling": {"type": "linear", "factor": 4}},
    "yarn": {"rope_theta": 90, "rope_scaling": {"rope_type": "yarn", "factor": 4, **TRAINED}},
    "qwen2, window": {},
    "gemma3": {"sliding_window_pattern": 6},
    "gemma3, scaled": {
        "rope_theta": 500,
        "rope_local_base_freq": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
    "phi3, partial": {"partial_rotary_factor": 0.75},
    "gpt_neox, serial": {"rotary_pct": 1, "rotary_emb_base": 10000},
    "olmo3": {"rope_theta": 90, "rope_scaling": {"rope_type": "yarn", "factor": 4, **TRAINED}},
    "gemma2": {},
    "gpt_oss": {},
    "smollm3, window": {},
    "qwen3_5": {"full_attention_interval": 4},
    "lfm2": {"block_ff_dim": 51, "intermediate_size": 7},
    "phi3, longrope": {
        "rope_theta": 90,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su", "short_factor": [1, 1.7, 3], "long_factor": [9] * 3},
    },
    "t5, gated": {"tie_word_embeddings": False},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_against_transformers(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    lm = umbel.load(tmp_path)
    assert_same(lm, model)
    scalars = sum(name.endswith("layer_scalar") for name, _ in model.named_buffers())
    assert lm.info.parameters == model.num_parameters() + scalars


def test_shards(tmp_path):
    model = save(llama(), tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize("name", AS_VERSION_4)
def test_a_config_as_transformers_4_wrote_it(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for field in "rope_parameters", "layer_types", "scale_decoder_outputs":
        config.pop(field, None)
    (tmp_path / "config.json").write_text(json.dumps(config | AS_VERSION_4[name]))
    if name.startswith("t5"):
        tensors = load_file(tmp_path / "model.safetensors")
        save_file(
            tensors | {"lm_head.weight": model.lm_head.weight}, tmp_path / "model.safetensors"
        )
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"rope_scaling": {"type": "su"}}, "short_factor"),
        ("phi3", {"rope_scaling": {"type": "yarn", "factor": 2}}, "longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("gemma2", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "kind of layer"),
        ("gemma3", {"rope_parameters": {"rope_type": "default"}}, "only full_attention"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ("t5", {"feed_forward_proj": "mish", "dense_act_fn": None}, "mish"),
    ],
)
def test_arithmetic_that_is_not_implemented(tmp_path, name, changes, words):
    save(CONFIGS[name], tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("sharded", [False, True])
def test_pytorch_model_bin(tmp_path, name, sharded):
    model = save(CONFIGS[name], tmp_path, torch.bfloat16)
    (tmp_path / "model.safetensors").unlink()
    state = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    files = {key: f"{i % 2}.bin" if sharded else "pytorch_model.bin" for i, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, tmp_path / file)
    if sharded:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(umbel.load(tmp_path, dtype="float32"), model)


def test_gemmas_image_token_is_left_out_of_a_text_model(tmp_path):
    model = save(gemma(), tmp_path)
    tokenizer = tiny.Tokenizer.from_str(tiny.byte_level_tokenizer())
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lm = umbel.load(tmp_path)
    assert_same(lm, model)
    with pytest.raises(umbel.OptionError, match="<image_soft_token>"):
        lm.encode("<image_soft_token>")


def test_a_vocabulary_and_merges_in_place_of_tokenizer_json(tmp_path):
    save(gpt2(), tmp_path)
    expected = umbel.load(tmp_path).encode(tiny.TEXT + "</s>")
    tiny.Tokenizer.from_str(tiny.byte_level_tokenizer()).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert umbel.load(tmp_path).encode(tiny.TEXT + "</s>") == expected
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert "tokenizer.json" in refusal(tmp_path)  # it splits words in its own way


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_sixteen_bit_weights(tmp_path, stored):
    model = save(gpt2(), tmp_path, getattr(torch, stored))
    assert umbel.load(tmp_path).info.dtype == stored
    assert_same(umbel.load(tmp_path, dtype="float32"), model)


def test_float16_rounds_the_matrices_and_computes_in_float32(tmp_path):
    model = save(llama(), tmp_path)
    for weight in model.parameters():
        weight.data = weight.data.half().float() if weight.ndim == 2 else weight.data
    assert_same(umbel.load(tmp_path, dtype="float16"), model)


@pytest.mark.parametrize("form", ["both", "head only", "wrapped", "diverged"])
def test_tied_weights_as_other_savers_leave_them(tmp_path, form):
    model = save(gpt2(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
    if form == "head only":
        del tensors["transformer.wte.weight"]
    elif form == "wrapped":
        tensors = {f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()}
    elif form == "diverged":
        tensors["lm_head.weight"] *= 2
        model.lm_head.weight = torch.nn.Parameter(tensors["lm_head.weight"])
    save_file(tensors, tmp_path / "other.safetensors")
    lm = umbel.load(tmp_path, checkpoint="other.safetensors")
    assert_same(lm, model)
    assert lm.info.parameters == model.num_parameters()


def test_the_repetition_penalty_is_that_of_transformers(llama_folder, lm):
    expected = oracle.greedy(oracle.load(llama_folder), IDS, 40, repetition_penalty=1.8)
    penalised = lm.generate(IDS, max_tokens=40, repetition_penalty=1.8).completions[0]
    assert oracle.all_tokens(penalised) == expected
    assert oracle.all_tokens(lm.generate(IDS, max_tokens=40).completions[0]) != expected


@pytest.mark.parametrize(
    "options",
    [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.2}, {"top_k": 12, "top_p": 0.8, "min_p": 0.1}],
)
def test_filters_keep_what_those_of_transformers_keep(lm, options):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    scores = torch.from_numpy(lm.prefill(IDS).logits)[None] / 0.7
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    result = lm.generate(
        IDS, n=2000, max_tokens=1, temperature=0.7, seed=0, ignore_eos=True, **options
    )
    assert {c.tokens[0] for c in result.completions} == set(np.flatnonzero(scores[0].isfinite()))
