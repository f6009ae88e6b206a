"""LoRA on experts, recurrent layers and multimodal wrappers, against PEFT."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import umbel
from tests.support import tiny
from tests.support.decoders import DECODERS, EXPERTS, wrapped
from tests.support.hub_models import assert_same, llama_like, save
from tests.support.lora import ALL, train
from tests.support.refusals import refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS = "lora/adapter_model.safetensors"
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
SQUARE = llama_like("granitemoe", intermediate_size=18)  # its gate_up_proj is 36 by 36


def fused(*names, **settings):
    return {"target_modules": [], "target_parameters": list(names), **settings}


def everything(model):
    """Every linear module, and every matrix of a router or of experts."""
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    ends = GATE_UP, DOWN, ".gate.weight", ".router.weight"
    parameters = [name for name, _ in model.named_parameters() if name.endswith(ends)]
    return {"target_modules": linear, "target_parameters": parameters or None}


def edit_tensors(path, change):
    save_file({name: t.contiguous() for name, t in change(load_file(path)).items()}, path)


@pytest.mark.parametrize("name", DECODERS)
def test_every_matrix_of_every_family(tmp_path, name):
    base = save(DECODERS[name], tmp_path / "base")
    model = train(base, tmp_path / "lora", everything(base))
    assert_same(umbel.load(tmp_path / "lora"), model)


CASES = {
    "gate and up alone": (EXPERTS["mixtral"], fused(GATE_UP)),
    "down alone": (EXPERTS["gpt_oss"], fused(DOWN)),
    "by layer": (
        EXPERTS["qwen3_moe"],
        fused(f"0.mlp.{GATE_UP}", DOWN, rank_pattern={DOWN: 3}, use_rslora=True),
    ),
    "all-linear": (EXPERTS["qwen3_moe"], ALL),
    "square": (SQUARE, fused(GATE_UP)),
    "saved router": (EXPERTS["granitemoe"], fused(DOWN, modules_to_save=["router"])),
    "saved experts": (
        EXPERTS["mixtral"],
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    ),
    "trained biases": (EXPERTS["gpt_oss"], fused(GATE_UP, DOWN, bias="all")),
    "dora on a recurrent layer": (DECODERS["lfm2"], ALL | {"use_dora": True}),
    "scaled embeddings": (
        DECODERS["gemma4"],
        {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_settings(tmp_path, name):
    config, settings = CASES[name]
    model = train(save(config, tmp_path / "base"), tmp_path / "lora", settings)
    assert_same(umbel.load(tmp_path / "lora"), model)


@pytest.mark.parametrize("config", [EXPERTS["mixtral"], SQUARE], ids=["oblong", "square"])
def test_fused_experts_before_peft_0_19_1_where_a_and_b_have_each_others_places(tmp_path, config):
    model = train(save(config, tmp_path / "base"), tmp_path / "lora", fused(GATE_UP))

    def exchanged(tensors):
        for key in [key for key in tensors if "lora_A" in key]:
            a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
            tensors[key] = b.unflatten(1, (4, -1)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (-1, 4)).permute(2, 1, 0).flatten(1)
        return tensors

    edit_tensors(tmp_path / WEIGHTS, exchanged)
    tiny.edit_json(tmp_path / "lora/adapter_config.json", peft_version="0.18.1")
    assert_same(umbel.load(tmp_path / "lora"), model)


@pytest.mark.parametrize("is_apart", [True, False], ids=["base apart", "base fused"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe, sparse"])
def test_a_module_for_each_expert_as_transformers_4_had(tmp_path, name, is_apart):
    base, tensors = save(EXPERTS[name], tmp_path / "base"), {}
    for key, weight in load_file(tmp_path / "base/model.safetensors").items():
        if ".experts." in key or key.endswith(".gate.weight"):
            module = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 4
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) / 4
    targets = {key.split(".")[-3] for key in tensors}
    assert len(targets) == 4
    config = peft.LoraConfig(r=4, target_modules=targets)
    config.save_pretrained(tmp_path / "lora")
    save_file(tensors, tmp_path / WEIGHTS)
    base.save_pretrained(tmp_path / "base", save_original_format=is_apart)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "lora").eval()
    assert_same(umbel.load(tmp_path / "base", adapter=tmp_path / "lora"), model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 3}, "the rank 3"),
        ({"r": 2}, "has the shape (5, 51, 36), and its change (10,"),
        ({"target_parameters": None}, "layers.0.mlp.experts.weight twice"),
        ({"target_parameters": [DOWN]}, "has no layers.0.mlp.experts.weight"),
    ],
)
def test_fused_experts_that_do_not_fit(tmp_path, changes, words):
    settings = fused(GATE_UP, DOWN)
    train(save(EXPERTS["mixtral"], tmp_path / "base"), tmp_path / "lora", settings)
    tiny.edit_json(tmp_path / "lora/adapter_config.json", **changes)
    assert words in refusal(tmp_path / "lora")


def test_square_experts_whose_turn_nothing_tells(tmp_path):
    config = llama_like("gpt_oss", head_dim=10, num_local_experts=5, intermediate_size=36)
    train(save(config, tmp_path / "base"), tmp_path / "lora", fused(DOWN))
    assert "only square experts" in refusal(tmp_path / "lora")


@pytest.mark.parametrize(
    "kind", ["gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"]
)
def test_a_multimodal_model_with_its_tower_among_the_targets(tmp_path, kind):
    base = save(wrapped(kind), tmp_path / "base")
    model = train(base, tmp_path / "lora", everything(base))
    assert any(".visual." in key or ".vision" in key for key in load_file(tmp_path / WEIGHTS))
    assert_same(umbel.load(tmp_path / "lora"), model)


def test_a_multimodal_model_under_the_names_before_transformers_4_52(tmp_path):
    base = save(wrapped("gemma3"), tmp_path / "base")
    model = train(base, tmp_path / "lora", everything(base), save_embedding_layers=False)

    def old(key):
        key = key.removeprefix("base_model.model.").removeprefix("model.")
        key = key.replace("language_model.", "language_model.model.")
        return "base_model.model." + key.replace("lm_head", "language_model.lm_head")

    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {old(k): t for k, t in tensors.items()})
    assert_same(umbel.load(tmp_path / "lora"), model)


def test_an_adapter_of_the_tower_alone(tmp_path):
    settings = {"target_modules": r".*vision_tower.*\.q_proj"}
    train(save(wrapped("gemma3"), tmp_path / "base"), tmp_path / "lora", settings)
    assert "no tensors for the text model" in refusal(tmp_path / "lora")


def test_keys_of_a_layer_that_reuses_another_layers_cache(tmp_path):
    model = train(save(DECODERS["gemma4"], tmp_path / "base"), tmp_path / "lora", ALL)

    def with_unused(tensors):
        keys = [key for key in tensors if ".0.self_attn.k_proj" in key]
        return tensors | {key.replace(".0.", ".2."): tensors[key].clone() for key in keys}

    edit_tensors(tmp_path / WEIGHTS, with_unused)
    assert_same(umbel.load(tmp_path / "lora"), model)
