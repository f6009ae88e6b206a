"""litgpt's files, made from transformers' models, which then judge them."""

import re
import shutil
import warnings

import pytest
import torch
import yaml

import umbel
from tests.support import tiny
from tests.support.decoders import DENSE, WINDOW
from tests.support.hub_models import assert_same, llama_like, save
from tests.support.refusals import refusal

LLAMA = {
    **{"n_layer": 3, "n_embd": 36, "n_head": 6, "n_query_groups": 2, "intermediate_size": 51},
    **{"padded_vocab_size": tiny.VOCAB, "norm_class_name": "RMSNorm", "norm_eps": 1e-6},
    **{"mlp_class_name": "LLaMAMLP", "rotary_percentage": 1.0, "parallel_residual": False},
    **{"bias": False, "hf_config": {"org": "acme", "name": "tiny"}, "latent_attention": None},
}
NORMS_AFTER = {"post_attention_norm": True, "post_mlp_norm": True}
GEMMA = NORMS_AFTER | {
    **{"name": "Gemma-tiny", "mlp_class_name": "GemmaMLP", "gelu_approximate": "tanh"},
    **{"scale_embeddings": True, "head_size": 10, "attention_scores_scalar": 7},
    **{"sliding_window_size": 9, "sliding_window_indices": [1, 0, 1, 0]},
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": (llama_like(num_key_value_heads=2, tie_word_embeddings=True), {}),
    "llama 3": (
        llama_like(
            num_key_value_heads=2,
            rope_parameters={"rope_type": "llama3", "original_max_position_embeddings": 64}
            | LLAMA_3,
        ),
        {"rope_adjustments": LLAMA_3 | {"original_max_seq_len": 64}},
    ),
    "mistral": (
        llama_like("mistral", rope_parameters={"rope_type": "linear", "factor": 4.0}, **WINDOW),
        {"sliding_window_size": 9, "rope_condense_ratio": 4},
    ),
    "qwen2": (llama_like("qwen2"), {"attn_bias": True}),
    "qwen3": (llama_like("qwen3", head_dim=10), {"norm_qk": True, "head_size": 10}),
    "phi3": (
        llama_like("phi3", hidden_size=48, partial_rotary_factor=0.75),
        {"n_embd": 48, "rotary_percentage": 0.75, "norm_eps": 1e-5},
    ),
    "olmo2": (
        DENSE["olmo2"],
        NORMS_AFTER
        | {"norm_qk": True, "norm_qk_type": "olmo2", "norm_1": False, "norm_2": False}
        | {"norm_eps": 1e-5},
    ),
    "gemma2": (
        DENSE["gemma2"],
        GEMMA | {"attention_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        llama_like(
            "gemma3_text", head_dim=10, query_pre_attn_scalar=7, sliding_window_pattern=2, **WINDOW
        ),
        GEMMA
        | {"norm_qk": True, "rope_base": 10**6, "rope_local_base_freq": 1e4}
        | {"rope_indices": [1, 0, 1]},
    ),
    "pythia": (
        llama_like("gpt_neox", hidden_size=48),
        {"n_embd": 48, "n_query_groups": 6, "norm_class_name": "LayerNorm", "norm_eps": 1e-5}
        | {"mlp_class_name": "GptNeoxMLP", "rotary_percentage": 0.25}
        | {"parallel_residual": True, "bias": True},
    ),
}
NAMES = {
    r"^(model|gpt_neox)\.": "transformer.",
    r"\.layers\.": ".h.",
    r"embed_tokens|embed_in": "wte",
    r"^embed_out": "lm_head",
    r"\.(final_layer_)?norm\.": ".ln_f.",
    r"input_layernorm": "norm_1",
    r"post_feedforward_layernorm": "post_mlp_norm",
    r"pre_feedforward_layernorm": "norm_2",
    r"\.(self_attn|attention)\.": ".attn.",
    r"\.([qk])_norm": r".norm_\1",
    r"o_proj|down_proj|dense_4h_to_h|dense(?=\.)": "proj",
    r"\.gate_proj": ".fc_1",
    r"\.up_proj": ".fc_2",
    r"dense_h_to_4h": "fc",
    r"qkv_proj": "qkv",
    r"query_key_value": "attn",  # GPT-NeoX has litgpt's older order
}


def convert(model, folder, changes, *, older=False):
    config, tensors = LLAMA | changes, {}
    after_attention = "post_attention_norm" if "post_attention_norm" in config else "norm_2"
    for name, tensor in model.state_dict().items():
        for pattern, word in (NAMES | {"post_attention_layernorm": after_attention}).items():
            name = re.sub(pattern, word, name)
        tensors[name] = tensor
    for name in list(tensors):
        if "gate_up_proj" in name:
            halves = (name.replace("gate_up_proj", f"fc_{half}") for half in (1, 2))
            tensors.update(zip(halves, tensors.pop(name).chunk(2), strict=True))
        if ".q_proj." in name:
            parts = [tensors.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
            grouped = [
                p.unflatten(0, (config["n_query_groups"] if older else 1, -1)) for p in parts
            ]
            fused = torch.cat(grouped, 1).flatten(0, 1)
            tensors[name.replace("q_proj", "attn" if older else "qkv")] = fused
    folder.mkdir(parents=True)
    torch.save(tensors, folder / "lit_model.pth")
    (folder / "model_config.yaml").write_text(yaml.dump(config))
    tiny.write_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "older"), [*((name, False) for name in MODELS), ("llama", True), ("qwen2", True)]
)
def test_against_transformers(tmp_path, name, older):
    config, changes = MODELS[name]
    model = save(config, tmp_path / "hub")
    assert_same(umbel.load(convert(model, tmp_path / "lit", changes, older=older)), model)


@pytest.fixture
def llama(tmp_path):
    model = save(MODELS["llama"][0], tmp_path / "hub")
    convert(model, tmp_path / "checkpoints/acme/tiny", {})
    return model


@pytest.fixture
def lit(tmp_path, llama):
    return tmp_path / "checkpoints/acme/tiny"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mlp_class_name": "LLaMAMoE"}, "mlp_class_name has 'LLaMAMoE'"),
        ({"shared_attention_norm": True}, "shared_attention_norm"),
        ({"latent_attention": {"q_lora_rank": 4}}, "latent_attention is not supported"),
        ({"rope_interleave": True}, "rope_interleave"),
        ({"rope_adjustments": {"factor": 4, "beta_fast": 32}}, "rope_adjustments"),
        ({"rope_adjustments": LLAMA_3, "rope_condense_ratio": 2}, "rope_condense_ratio"),
        ({"parallel_residual": True}, "parallel_residual has True, but in llama"),
        ({"name": "Gemma-2b"}, "but in gemma2"),
        ({"sliding_window_size": 9, "sliding_window_indices": [1]}, "sliding_window_indices"),
        ({"n_query_groups": 3}, "attn.qkv.weight has the shape (60, 36), not 72 rows"),
        ({"n_head": 7}, "does not divide"),
    ],
)
def test_configs_that_are_refused(lit, changes, words):
    (lit / "model_config.yaml").write_text(yaml.dump(LLAMA | changes))
    assert words in refusal(lit)


def test_files_that_cannot_be_read(lit):
    (lit / "model_config.yaml").write_text("name: !!python/name:os.getcwd")
    assert "is not plain YAML" in refusal(lit)
    (lit / "model_config.yaml").unlink()
    assert "model_config.yaml is missing" in refusal(lit)
    torch.save(torch.load(lit / "lit_model.pth"), lit / "lit_model.pth", pickle_protocol=5)
    assert "pickle protocol" in refusal(lit)


def test_a_runs_final_step_and_its_prompt_style(tmp_path, llama, lit):
    for step in "step-000100", "final":
        shutil.copytree(lit, tmp_path / "out" / step)
    state = {"model": torch.load(lit / "lit_model.pth"), "optimizer": {}, "iter_num": 3}
    torch.save(state, tmp_path / "out/final/lit_model.pth")
    (tmp_path / "out/final/prompt_style.yaml").write_text("class_path: litgpt.prompts.Alpaca")
    with pytest.warns(umbel.UmbelWarning) as caught:
        assert_same(umbel.load(tmp_path / "out"), llama)
    newest, style = (str(warning.message) for warning in caught)
    assert "its newest, final," in newest
    assert "litgpt.prompts.Alpaca" in style


def tune(model, lit, folder, roles):
    """Changes `model` as the adapter does, which has rank 3 and alpha 6."""
    tensors = {}

    def add(module, *linears):
        a = [torch.randn(3, linear.in_features) / 8 for linear in linears]
        b = [torch.randn(linear.out_features, 3) / 8 for linear in linears]
        tensors.update({f"{module}.lora_A": torch.cat(a), f"{module}.lora_B": torch.cat(b)})
        for linear, down, up in zip(linears, a, b, strict=True):
            linear.weight = torch.nn.Parameter(linear.weight + 2 * up @ down)

    add("lm_head", model.lm_head)
    for index, layer in enumerate(model.model.layers):
        inputs = (getattr(layer.self_attn, f"{role[0]}_proj") for role in roles)
        add(f"transformer.h.{index}.attn.qkv", *inputs)
        add(f"transformer.h.{index}.attn.proj", layer.self_attn.o_proj)
        add(f"transformer.h.{index}.mlp.fc_2", layer.mlp.up_proj)
    folder.mkdir(parents=True)
    torch.save({"model": tensors}, folder / "lit_model.pth.lora")
    shutil.copy(lit / "model_config.yaml", folder)
    settings = {f"lora_{role}": role in roles for role in ("query", "key", "value")}
    settings |= {"checkpoint_dir": "acme/tiny", "lora_r": 3, "lora_alpha": 6, "seed": 1}
    (folder / "hyperparameters.yaml").write_text(yaml.dump(settings))
    return folder


@pytest.mark.parametrize("roles", [["query", "value"], ["key"]])
def test_lora_on_its_own_base_and_on_the_hubs(tmp_path, llama, lit, roles):
    lora = tune(llama, lit, tmp_path / "out/step-000002", roles)
    with warnings.catch_warnings(action="error"):
        assert_same(umbel.load(lora), llama)
        assert_same(umbel.load(tmp_path / "hub", adapter=lora), llama)


def test_lora_that_is_refused(tmp_path, llama, lit):
    lora = tune(llama, lit, tmp_path / "out", ["key"])
    save(llama_like(), tmp_path / "other")
    assert "k_proj.weight has the shape" in refusal(tmp_path / "other", adapter=lora)
    (lora / "hyperparameters.yaml").write_text("checkpoint_dir: gone")
    assert "'gone', is not here" in refusal(lora)
    assert "hyperparameters.yaml does not give" in refusal(lit, adapter=lora)
    older = {"transformer.h.0.attn.attn.lora_A": torch.ones(8, 36)}
    torch.save(older, lora / "lit_model.pth.lora")
    assert "merge_lora" in refusal(lit, adapter=lora)
