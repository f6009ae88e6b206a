"""The ways in which files lay out multimodal models and experts."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import umbel
from tests.support import oracle, tiny
from tests.support.decoders import DECODERS, wrapped
from tests.support.hub_models import IDS, assert_same, llama_like, save
from tests.support.refusals import refusal

WRAPPERS = ["gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"]


def save_as_in_memory(model, folder):
    """`save_pretrained` turns the names back into those of the published files."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_of_a_wrapper(tmp_path, kind):
    model = save(wrapped(kind), tmp_path)
    assert_same(umbel.load(tmp_path), model)
    save_as_in_memory(model, tmp_path)
    assert_same(umbel.load(tmp_path), model)


def test_a_wrappers_end_tokens_come_first(tmp_path):
    save(wrapped("gemma3"), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    tiny.edit_json(tmp_path / "config.json", eos_token_id=[1, 9])
    assert umbel.load(tmp_path).eos_token_ids == [1, 9]
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "quantization_config" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_experts_as_transformers_holds_them(tmp_path, name):
    model = save(DECODERS[name], tmp_path)
    save_as_in_memory(model, tmp_path)
    assert any(key.endswith("gate_up_proj") for key in model.state_dict())
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize(
    ("removed", "words"),
    [
        (r"1\.block_sparse_moe\.experts\.2\.w1", "lack expert 2 of layers.1.experts.gate_proj"),
        (r"experts\.4\.", "has the shape (4, 51, 36), not (5, 51, 36)"),
    ],
)
def test_a_missing_expert_is_named(tmp_path, removed, words):
    save(DECODERS["mixtral"], tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if not re.search(removed, name)}, file)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_mxfp4(tmp_path, backend):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 10, "num_local_experts": 5}
    model = save(llama_like("gpt_oss", num_hidden_layers=2, **sizes), tmp_path)
    shards = {"a.safetensors": load_file(tmp_path / "model.safetensors"), "b.safetensors": {}}
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            groups = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            # Large enough for the gate's clamps to matter.
            scales = torch.randint(121, 126, groups, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del shards["a.safetensors"][name]
            shards["a.safetensors"][f"{name}_blocks"] = blocks
            shards["b.safetensors"][f"{name}_scales"] = scales
    (tmp_path / "model.safetensors").unlink()
    for file, tensors in shards.items():
        save_file(tensors, tmp_path / file)
    index = {"weight_map": {name: file for file, names in shards.items() for name in names}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same(umbel.load(tmp_path, dtype="float32", backend=backend, device="cpu"), model)


def test_gemma_4_as_it_was_published(tmp_path):
    """With sizes for its full layers, and with keys for the layers that reuse a cache."""
    model = save(DECODERS["gemma4"], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"], config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"global_head_dim": 24}))
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.4.self_attn.k_proj.weight": torch.ones(48, 36)}, file)
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("olmo3", lambda rope: {"rope_parameters": rope["full_attention"]}),
        ("gemma4", lambda rope: {"rope_parameters": rope | {"rope_type": "default"}}),
        ("gpt_oss", lambda _: {"rope_parameters": None}),
        ("gemma4, experts", lambda _: {"vocab_size_per_layer_input": 0}),
    ],
)
def test_a_config_as_other_versions_wrote_it(tmp_path, name, changes):
    model = save(DECODERS[name], tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes(model.config.rope_parameters))
    assert_same(umbel.load(tmp_path), model)


def test_qwen_3_5_with_its_prefix_three_times(tmp_path):
    model = save(wrapped("qwen3_5"), tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    thrice = {n.replace("language_model.", "language_model." * 3): t for n, t in tensors.items()}
    save_file(
        {n.replace(".visual.", ".language_model.visual."): t for n, t in thrice.items()}, file
    )
    assert_same(umbel.load(tmp_path), model)


def test_longrope_ends_where_its_factors_would_change(tmp_path):
    model = save(DECODERS["phi3, longrope"], tmp_path)
    lm, ids = umbel.load(tmp_path), IDS + IDS[:20]
    assert lm.context_length == 90
    ours = lm.generate(ids, max_tokens=0, prompt_logprobs=True).prompt_logprobs[1:]
    expected = oracle.logprobs(model, ids)[np.arange(89), ids[1:]]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "mixtral", "qwen3_5", "wrapped"])
def test_a_live_module_runs_on_umbels_forward_pass(tmp_path, name):
    model = save(DECODERS.get(name) or wrapped("gemma3"), tmp_path)
    lm = umbel.from_torch(model, tmp_path)
    assert lm.info.layers > 0
    assert_same(lm, model)


def test_a_live_module_with_longrope_keeps_its_whole_context(tmp_path):
    lm = umbel.from_torch(save(DECODERS["phi3, longrope"], tmp_path), tmp_path)
    assert (lm.context_length, lm.info.layers) == (900, 0)


def test_info_counts_experts_and_states(tmp_path):
    save(DECODERS["qwen3_5_moe"], tmp_path)
    info = umbel.load(tmp_path, cache_memory="1MB").info
    assert (info.experts, info.experts_per_token, info.recurrent_layers) == (7, 3, 3)
    assert info.cache_states > 2
    assert info.cache_bytes <= 10**6
    assert "two recurrent states" in refusal(tmp_path, umbel.OptionError, cache_memory="50KB")
