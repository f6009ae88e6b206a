"""Checkpoints in AWQ, GPTQ, FP8 and compressed-tensors give exactly their files' values."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_array_equal
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import umbel
from tests.support import lora, oracle, tiny
from tests.support.decoders import DECODERS, wrapped
from tests.support.hub_models import assert_same, llama_like, save
from tests.support.quantising import Floats, Integers, compressed, quantise, save_tensors
from tests.support.refusals import refusal
from umbel import host
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.checkpoints.fallback import check_before_download
from umbel.checkpoints.quantisation import bits, fp8
from umbel.jobs.fingerprint import fingerprint
from umbel.model.quantised import Quantised
from umbel.options import LoadOptions
from umbel.tp_worker import shard

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 1}
PACK, BYTES, UP = "pack-quantized", "int-quantized", "model.layers.0.mlp.up_proj."
AWQ, GPTQ = Integers("awq", symmetric=False), Integers("gptq")
FP8 = Floats({"quant_method": "fp8", "weight_block_size": [40, 64]}, (40, 64), "weight_scale_inv")


def floats(tile, **weights):
    return Floats(compressed("float-quantized", type="float", **weights), tile)


# With the blocks that hold each.
SCHEMES = [
    (AWQ, "q5_0"),
    (Integers("awq"), "q4_0"),
    (replace(AWQ, group=-1), "q5_0"),
    (replace(AWQ, group=16), None),
    (GPTQ, "q4_0"),
    (Integers("gptq", group=64, symmetric=False), "q5_0"),  # the last group is short
    (Integers("gptq_v2", symmetric=False), "q5_0"),
    (Integers("gptq_v2", 8, group=-1), "q8_0"),
    (Integers("gptq", 8, symmetric=False), None),
    (Integers("gptq", 2, symmetric=False), "q4_0"),
    (Integers("gptq", 3, symmetric=False), "q4_0"),
    (Integers("gptq", 3), "q4_0"),
    (Integers("gptq", shuffled=True), None),
    (Integers(PACK, scale_dtype=torch.bfloat16), "q4_0"),
    (Integers(PACK, scale_dtype=torch.bfloat16, size=1e-4), None),
    (Integers(PACK, scale_dtype=torch.float32), None),
    (Integers(PACK, symmetric=False), "q5_0"),
    (Integers(PACK, symmetric=False, shuffled=True), None),
    (Integers(PACK, 5), "q5_0"),
    (Integers(PACK, 6, symmetric=False), "q8_0"),
    (Integers(PACK, 8, group=-1), "q8_0"),
    (Integers(BYTES, 8, group=-1), "q8_0"),
    (Integers(BYTES, 8, group=-1, symmetric=False), None),
    (FP8, None),
    (Floats({"quant_method": "fp8"}, scale="weight_scale_inv", scale_dtype=torch.bfloat16), None),
    (Floats({"quant_method": "fbgemm_fp8"}, (1, 999)), None),
    (floats((999, 999), strategy="tensor"), None),
    (floats((1, 999), strategy="channel"), None),
    (floats((32, 16), strategy="block", block_structure=[32, 16]), None),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save(llama_like(**SIZES), folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def plain(original, tmp_path):
    return shutil.copytree(original, tmp_path / "plain")


@pytest.fixture
def write(plain, tmp_path):
    """`plain` gets the same values."""
    return lambda scheme: quantise(plain, tmp_path / "quantised", scheme)


def opened(folder, **options):
    return open_checkpoint(str(folder), LoadOptions(**options))


def assert_equal(weights, expected):
    assert weights.keys() == expected.keys()
    for name, tensor in weights.items():
        assert_array_equal(tensor.whole(), expected[name].whole(), strict=True, err_msg=name)


def blocks_of(weights):
    """The kinds that hold the quantised matrices."""
    quantised = [tensor for tensor in weights.values() if tensor.dtype != "float32"]
    return {t.blocks.dtype if isinstance(t, Quantised) else None for t in quantised}


def edit(folder, changes):
    """By the ends of the names of one matrix's parts. None removes one."""
    tensors = load_file(folder / "model.safetensors")
    for part, change in changes.items():
        if change is None:
            del tensors[UP + part]
        else:
            tensors[UP + part] = change(tensors.get(UP + part))
    save_tensors(tensors, folder)


@pytest.mark.parametrize(("scheme", "blocks"), SCHEMES)
def test_the_files_own_values(plain, write, monkeypatch, scheme, blocks):
    for module, name, size in (bits, "CHUNK", 1000), (fp8, "CHUNK", 1000), (bits, "_BAND", 5):
        monkeypatch.setattr(module, name, size)
    weights, expected = opened(write(scheme)).weights, opened(plain).weights
    assert_equal(weights, expected)
    assert blocks_of(weights) == {blocks}
    [name] = [name for name in weights if name.endswith("down")]
    assert weights[name].sliceable  # or a back end would hold all of it in float32
    spans = [(0, 1), (2, 2), (3, 5), (7, 41), (40, 64)]
    with ThreadPoolExecutor(2) as pool:
        for (a, b), rows in zip(
            spans, pool.map(lambda s: weights[name].read(*s), spans), strict=True
        ):
            assert_array_equal(rows, expected[name].read(a, b), strict=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("scheme", "dtype"), [(AWQ, "awq"), (GPTQ, "gptq"), (FP8, "fp8")])
def test_it_runs_as_transformers_runs_its_values(plain, write, scheme, dtype, backend):
    lm = umbel.load(write(scheme), dtype="float32", backend=backend, device="cpu")
    assert_same(lm, oracle.load(plain))
    assert opened(lm.info.source).weights["0.up"].dtype == dtype


@pytest.mark.parametrize("scheme", [AWQ, GPTQ, Integers(PACK, 8)])
def test_the_native_back_end_keeps_the_blocks(tmp_path, scheme):
    sizes = SIZES | {"intermediate_size": 2048}  # a small matrix is mostly padding
    save(llama_like(**sizes), plain := tmp_path / "plain")
    folder = quantise(plain, tmp_path / "quantised", scheme)
    kept, wide = umbel.load(folder, backend="native"), umbel.load(folder, dtype="bfloat16")
    assert kept.info.dtype == scheme.config()["quant_method"]
    assert kept.info.weight_bytes < 0.8 * wide.info.weight_bytes


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("phi3", {}),
        ("gpt_neox", {}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_blocks_outlast_a_familys_layout(tmp_path, kind, changes):
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": tiny.VOCAB}
    is_gpt2 = kind == "gpt2"
    config = transformers.GPT2Config(**sizes) if is_gpt2 else llama_like(kind, **SIZES | changes)
    save(config, plain := tmp_path / "plain")
    weights = opened(quantise(plain, tmp_path / "gptq", GPTQ, transposed=is_gpt2)).weights
    assert_equal(weights, opened(plain).weights)
    assert blocks_of(weights) == {"q4_0"}
    assert sum(isinstance(tensor, Quantised) for tensor in weights.values()) >= 6


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_5_moe"])
def test_the_text_model_of_a_wrapper(tmp_path, kind):
    """Its sizes are no multiples of a word or of a group."""
    save(wrapped(kind), plain := tmp_path / "plain")
    weights = opened(quantise(plain, tmp_path / "packed", Integers(PACK, symmetric=False))).weights
    assert_equal(weights, opened(plain).weights)
    assert None in blocks_of(weights)


def test_fused_experts_in_fp8(tmp_path):
    model = save(DECODERS["qwen3_moe"], tmp_path)
    tensors = {}
    for name, weight in model.named_parameters():
        tensors[name] = weight.data
        if weight.ndim == 3:
            weight.data, parts = replace(FP8, tile=(8, 16)).matrix(*weight.shape)
            tensors |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
            tensors[f"{name}_activation_scale"] = torch.ones(len(weight))
    save_tensors(tensors, tmp_path)
    settings = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_same(umbel.load(tmp_path, dtype="float32"), model)


def test_every_byte_of_fp8_and_scales_that_are_exponents(write):
    folder, codes = write(FP8), (torch.arange(96 * 64) % 256).byte().view(torch.float8_e4m3fn)
    exponents = torch.full((3, 1), 125, dtype=torch.uint8)
    edit(folder, {"weight": lambda w: codes.view(w.shape), "weight_scale_inv": lambda _: exponents})
    assert_array_equal(opened(folder).weights["0.up"].whole().ravel(), codes.float() / 4)


def test_gpt_oss_keeps_its_blocks(tmp_path):
    save(llama_like("gpt_oss", **SIZES, head_dim=8, num_local_experts=4), tmp_path)
    tensors, values = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(100, 140, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name.split(".")[-1]] = convert_moe_packed_tensors(blocks, scales).float().mT
    save_tensors(tensors, tmp_path)
    weights, fused = opened(tmp_path).weights, values["gate_up_proj"]
    assert blocks_of(weights) == {"mxfp4"}
    for role, wanted in (
        ("gate", fused[:, ::2]),
        ("up", fused[:, 1::2]),
        ("down", values["down_proj"]),
    ):
        assert_array_equal(weights[f"0.expert_{role}"].whole(), wanted)


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_an_old_folder(plain, write, scheme, file, settings):
    folder = write(scheme)
    edit(folder, {"bias": lambda _: torch.zeros(96)})  # for which Llama has no place
    tiny.edit_json(folder / "config.json", quantization_config=None)
    assert "no quantization_config in config.json, and no quantize_config.json" in refusal(folder)
    for each in folder, plain:  # beside weights that are not quantised, it means nothing
        (each / file).write_text(json.dumps(settings))
    assert_equal(opened(folder).weights, opened(plain).weights)


@pytest.mark.parametrize("method", ["gptq", PACK])
def test_one_matrix_in_another_of_the_configs_formats(write, method):
    folder, wider = write(usual := Integers(method)), Integers(method, 8, group=-1)
    values, parts = wider.matrix(96, 64)
    edit(folder, {name: lambda _, part=part: part for name, part in parts.items()})
    assert "has the shape" in refusal(folder)
    settings = usual.config()
    if method == "gptq":
        settings["dynamic"] = {"-:lm_head": {}, "+:.*up_proj": {"bits": 8, "group_size": -1}}
    else:
        settings["config_groups"]["group_1"] = wider.config()["config_groups"]["group_0"]
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    weights = opened(folder).weights
    assert blocks_of(weights) == {"q4_0", "q8_0"}
    assert_array_equal(weights["0.up"].whole(), values)


@pytest.mark.parametrize("scheme", [AWQ, FP8])
def test_an_adapter_and_ranks(plain, write, tmp_path, scheme):
    folder, adapter = write(scheme), str(tmp_path / "adapter")
    lora.train(oracle.load(plain), adapter, {"target_modules": ["q_proj"], "use_dora": True})
    ours, theirs = (opened(each, adapter=adapter) for each in (folder, plain))
    assert_equal(ours.weights, theirs.weights)
    assert ("q5_0" in blocks_of(ours.weights)) == (scheme is AWQ)
    for rank in range(2):
        assert_equal(
            *(shard(each.architecture, each.weights, rank, 2)[1] for each in (ours, theirs))
        )


@pytest.mark.parametrize(
    ("scheme", "parts"),
    [
        (AWQ, ["qweight", "qzeros", "scales"]),
        (
            Integers("gptq", symmetric=False, shuffled=True),
            ["qweight", "qzeros", "scales", "g_idx"],
        ),
        (Integers(PACK, symmetric=False, shuffled=True), ["weight_zero_point", "weight_g_idx"]),
        (Integers(PACK), ["weight_packed", "weight_scale"]),
        (floats((999, 999), strategy="tensor"), ["weight", "weight_scale"]),
    ],
)
def test_a_jobs_fingerprint_has_every_part(write, scheme, parts):
    folder = write(scheme)
    info = SimpleNamespace(source=str(folder), dtype="", backend="", instruction_set="")
    hashes = [fingerprint(info, {}, version_1=False)["model"] for _ in range(2)]
    for part in parts:
        edit(folder, {part: lambda t: t[np.arange(len(t))[::-1].copy()] if t.ndim else 2 * t})
        hashes.append(fingerprint(info, {}, version_1=False)["model"])
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 1 + len(parts)


@pytest.mark.parametrize(
    ("scheme", "part", "named"),
    [
        (AWQ, "qweight", "weight"),
        (GPTQ, "scales", "weight_scale"),
        (Integers(PACK), "weight_packed", "weight"),
        (Integers(BYTES, 8), "weight", "weight"),
        (FP8, "weight", "weight"),
    ],
)
def test_a_hole_is_named(write, scheme, part, named):
    edit(folder := write(scheme), {part: torch.zeros_like})
    with pytest.warns(umbel.UmbelWarning, match=rf"all of layers.0.mlp.up_proj.{named}\. "):
        opened(folder)


def test_a_download_is_not_refused_for_its_size_in_bfloat16(plain, write, monkeypatch):
    folder, size = write(GPTQ), opened(plain).parameters
    monkeypatch.setattr(host, "memory_bytes", lambda: size)
    monkeypatch.setattr(host, "swap_bytes", lambda: 0)
    check_before_download("a/b", LoadOptions(device="cpu"), folder)
    with pytest.raises(umbel.CheckpointError, match="in bfloat16"):
        check_before_download("a/b", LoadOptions(device="cpu", dtype="bfloat16"), folder)


@pytest.mark.parametrize(
    ("scheme", "changes", "words"),
    [
        (AWQ, {"scales": None}, f"they lack {UP}scales"),
        (AWQ, {"qweight": None}, "qzeros has the type I32, and is part of no matrix in awq"),
        (AWQ, {"qzeros": lambda t: t[:1]}, "qzeros has the shape (1, 12), not (2, 12)"),
        (AWQ, {"qweight": lambda t: t.float()}, "qweight has the type float32, not I32"),
        (AWQ, {"qweight": lambda t: t[:0]}, "has the shape (0, 12), not (any, any)"),
        (AWQ, {"weight": lambda _: torch.ones(96, 64)}, "both as it is and quantised"),
        (GPTQ, {"bias": lambda _: torch.ones(96)}, "no place for layers.0.mlp.up_proj.bias"),
        (GPTQ, {"g_idx": lambda t: t + 1}, "g_idx names groups outside 0 to 1"),
        (Integers("gptq", shuffled=True), {"g_idx": None}, f"they lack {UP}g_idx"),
        (Integers(PACK), {"weight_shape": lambda t: t * 2**50}, "weight_packed has the shape"),
        (Integers(PACK, symmetric=False), {"weight_zero_point": None}, "lack"),
        (FP8, {"weight_scale_inv": None}, f"they lack {UP}weight_scale_inv"),
        (FP8, {"weight_scale_inv": lambda t: t.T}, "has the shape (1, 3), not (3, 1)"),
        (FP8, {"weight": lambda t: t.to(torch.float8_e5m2)}, "has the type F8_E5M2"),
        (
            FP8,
            {"weight": lambda t: t.float()},
            "no place for layers.0.mlp.up_proj.weight_scale_inv",
        ),
    ],
)
def test_a_part_that_is_wrong(write, scheme, changes, words):
    edit(folder := write(scheme), changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (AWQ.config(), "scales has the shape"),
        (FP8.config(), "they have no matrix in fp8"),
        (GPTQ.config() | {"bits": 8}, "scales has the shape"),
        (GPTQ.config() | {"group_size": 16}, "scales has the shape"),
        (GPTQ.config() | {"checkpoint_format": "gptq_v2"}, "not symmetric in version 2"),
        (GPTQ.config() | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ.config() | {"is_marlin_format": True}, "it has is_marlin_format"),
        (GPTQ.config() | {"bits": 5}, "bits is 5, and Umbel reads only 2, 3, 4, 8"),
        (GPTQ.config() | {"group_size": "many"}, "group_size: input should be a valid integer"),
        (AWQ.config() | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ.config() | {"backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", "quant_method is None"),
        (FP8.config() | {"weight_block_size": [0, 8]}, "weight_block_size.0"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "format is 'nvfp4-pack-quantized'"),
        (compressed("mixed-precision", type="float", num_bits=4), "num_bits of floats is 4"),
        (compressed(PACK, strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed(PACK) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(PACK) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_config_that_is_wrong_or_unsupported(write, settings, words):
    tiny.edit_json((folder := write(GPTQ)) / "config.json", quantization_config=settings)
    assert words in refusal(folder)
