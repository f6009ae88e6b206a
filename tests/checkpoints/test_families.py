"""Tiny random models that transformers saves, with weights large enough to expose any detail."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import umbel
from tests.support import oracle, tiny


def llama(**changes):
    sizes = {"hidden_size": 36, "intermediate_size": 51, "num_attention_heads": 6}
    return LlamaConfig(vocab_size=tiny.VOCAB, num_hidden_layers=3, **sizes | changes)


def gpt2(**changes):
    return GPT2Config(
        vocab_size=tiny.VOCAB, n_embd=35, n_head=5, n_layer=3, n_positions=99, **changes
    )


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
}
IDS = tiny.random_ids(70)


def save(config, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(weight.ndim == 1 and name.endswith("weight"), 0.25)
    model.to(dtype).save_pretrained(folder, **options)
    tiny.write_tokenizer(folder)
    return oracle.load(folder)


def assert_same(lm, model):
    result = lm.generate(IDS, max_tokens=12, prompt_logprobs=True, ignore_eos=True)
    tokens = IDS + result.completions[0].tokens
    expected = oracle.logprobs(model, tokens[:-1])
    assert tokens[70:] == expected[69:].argmax(-1).tolist()
    actual = result.prompt_logprobs[1:] + result.completions[0].logprobs
    assert_allclose(actual, expected[np.arange(81), tokens[1:]], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_against_transformers(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    lm = umbel.load(tmp_path)
    assert_same(lm, model)
    assert lm.info.parameters == model.num_parameters()


def test_shards(tmp_path):
    model = save(llama(), tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same(umbel.load(tmp_path), model)


def test_a_config_as_transformers_4_wrote_it(tmp_path):
    model = save(CONFIGS["llama, theta"], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"], config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"rope_theta": 77, "rope_scaling": None})
    )
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_sixteen_bit_weights(tmp_path, stored):
    model = save(gpt2(), tmp_path, getattr(torch, stored))
    assert umbel.load(tmp_path).info.dtype == {"float16": "float32"}.get(stored, stored)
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
