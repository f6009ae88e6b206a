"""LoRA adapters, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import umbel
from tests.support import oracle, tiny
from tests.support.hub_models import IDS, assert_same, gpt2, llama_like, save, t5
from tests.support.lora import ALL, train
from tests.support.refusals import refusal
from umbel.checkpoints.adapters import base_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = llama_like(tie_word_embeddings=True)


def tokens(indices, **settings):
    return {"trainable_token_indices": indices, **settings}


SOME = [IDS[3], IDS[0], IDS[40]]
CASES = {
    "plain": (llama_like(), {}),
    "rslora": (llama_like(), ALL | {"use_rslora": True}),
    "dora": (llama_like(), ALL | {"use_dora": True}),
    "ranks": (
        llama_like(),
        ALL
        | {"rank_pattern": {"1.mlp.up_proj": 7, "up_proj": 2}, "alpha_pattern": {"[qk]_proj": 1}},
    ),
    "saved modules": (llama_like(), {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "embedding": (llama_like(), {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding, dora": (llama_like(), {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied head": (llama_like(tie_word_embeddings=True), {"target_modules": ["lm_head"]}),
    "biases": (llama_like("qwen2"), {"bias": "all", "lora_bias": True}),
    "gpt2": (gpt2(), ALL),
    "positions": (gpt2(), {"target_modules": ["wpe", "wte"]}),
    "gpt2, dora": (gpt2(), ALL | {"use_dora": True}),
    "fused per head": (llama_like("gpt_neox", rotary_pct=1), ALL),
    "gemma's gains": (llama_like("gemma3_text", head_dim=8), {"modules_to_save": ["q_norm"]}),
    "t5": (t5(), ALL),
    "tokens": (llama_like(), tokens(SOME)),
    "tokens, tied": (TIED, tokens(SOME)),
    "tokens of both": (TIED, tokens({"embed_tokens": SOME, "lm_head": SOME})),
    "tokens of each": (TIED, tokens({"embed_tokens": SOME, "lm_head": IDS[5:7]})),
    "tokens of the head": (TIED, tokens({"lm_head": SOME})),
    "tokens, and the head's lora": (llama_like(), tokens(SOME, target_modules=["lm_head"])),
    "tokens, gpt2": (gpt2(), tokens(SOME)),
    "tokens, t5": (t5(), tokens(SOME)),
    "t5's position bias": (t5(), {"target_modules": ["relative_attention_bias"]}),
}


@pytest.mark.parametrize("name", CASES)
def test_against_peft(tmp_path, name):
    config, settings = CASES[name]
    model = train(save(config, tmp_path / "base"), tmp_path / "lora", settings)
    assert_same(umbel.load(tmp_path / "base", adapter=tmp_path / "lora"), model)


@pytest.fixture
def adapted(tmp_path):
    return train(save(llama_like(), tmp_path / "base"), tmp_path / "lora", ALL)


def test_an_adapter_finds_its_base(tmp_path, adapted):
    assert_same(umbel.load(tmp_path / "lora"), adapted)
    tiny.edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="/gone/base")
    assert_same(umbel.load(tmp_path / "lora/adapter_model.safetensors"), adapted)
    tiny.edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="/gone/other")
    assert "/gone/other" in refusal(tmp_path / "lora")


def test_new_tokens_and_the_adapters_own_tokenizer(tmp_path):
    base = save(llama_like(), tmp_path / "base")
    base.resize_token_embeddings(tiny.VOCAB + 1)
    model = train(base, tmp_path / "lora", {}, safe_serialization=False)
    tokenizer = tiny.Tokenizer.from_str(tiny.byte_level_tokenizer())
    tokenizer.add_special_tokens(["<new>"])
    tokenizer.save(str(tmp_path / "lora/tokenizer.json"))
    lm = umbel.load(tmp_path / "lora")
    assert_same(lm, model)
    assert lm.encode("<new>") == [tiny.VOCAB]


def test_saved_modules_that_come_with_their_originals(tmp_path):
    base = save(llama_like(tie_word_embeddings=True), tmp_path / "base")
    settings = {"modules_to_save": ["embed_tokens", "lm_head"]}
    model = train(base, tmp_path / "lora", settings, save_embedding_layers=True)
    assert_same(umbel.load(tmp_path / "lora"), model)


def test_a_change_to_the_encoders_embedding_alone_is_refused(tmp_path):
    settings = {"target_modules": ["encoder.embed_tokens"]}
    train(save(t5(), tmp_path / "base"), tmp_path / "lora", settings)
    assert "encoder.embed_tokens" in refusal(tmp_path / "lora")


@pytest.mark.parametrize("config", [llama_like(), TIED], ids=["apart", "tied"])
def test_new_tokens_that_alone_are_trained(tmp_path, config):
    base = save(config, tmp_path / "base")
    base.resize_token_embeddings(tiny.VOCAB + 2)
    model = train(base, tmp_path / "lora", tokens([tiny.VOCAB + 1, IDS[0]]))
    tokenizer = tiny.Tokenizer.from_str(tiny.byte_level_tokenizer())
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save(str(tmp_path / "lora/tokenizer.json"))
    ids = [*IDS[:4], tiny.VOCAB + 1, 5]
    logits = torch.tensor(umbel.load(tmp_path / "lora").prefill(ids).logits)
    assert logits.log_softmax(-1).numpy() == pytest.approx(
        oracle.logprobs(model, ids)[-1], abs=1e-4
    )


@pytest.mark.parametrize(
    ("indices", "words"), [([1, 2, 999], "no row for 999"), ([1], "has 1 tokens"), (None, "has 0")]
)
def test_trainable_tokens_that_do_not_fit(tmp_path, indices, words):
    train(save(llama_like(), tmp_path / "base"), tmp_path / "lora", tokens(SOME))
    tiny.edit_json(tmp_path / "lora/adapter_config.json", trainable_token_indices=indices)
    assert words in refusal(tmp_path / "lora")


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["shared", "q"]}, {"modules_to_save": ["shared"]}]
)
def test_a_change_to_t5s_shared_module_has_no_effect_as_in_peft(tmp_path, settings):
    model = train(save(t5(), tmp_path / "base"), tmp_path / "lora", settings)
    with pytest.warns(umbel.UmbelWarning, match="makes to shared is left out"):
        assert_same(umbel.load(tmp_path / "lora"), model)


def test_a_trainers_state_beside_an_adapter(tmp_path, adapted):
    for name in "optimizer.pt", "scaler.pt", "rng_state.pth", "training_args.bin":
        torch.save({"step": 1}, tmp_path / "lora" / name)
    assert_same(umbel.load(tmp_path / "lora"), adapted)


@pytest.mark.usefixtures("adapted")
def test_a_neighbour_stands_in_for_a_path_but_not_for_a_hub_model(tmp_path):
    for name, found in ("owner/base", "owner/base"), ("C:\\runs\\base", str(tmp_path / "base")):
        tiny.edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path=name)
        assert base_of(tmp_path / "lora") == (found, None)


def test_merging_comes_before_rounding(tmp_path):
    base = save(llama_like(), tmp_path / "base", torch.bfloat16)
    train(base, tmp_path / "lora", ALL).merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = umbel.load(tmp_path / "merged", dtype="bfloat16", tokenizer=tmp_path / "base")
    lm = umbel.load(tmp_path / "lora")
    assert lm.info.dtype == "bfloat16"
    assert lm.prefill(IDS).logits == pytest.approx(merged.prefill(IDS).logits, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"r": 8}, "rank 8"),
    ],
)
def test_settings_that_are_refused(tmp_path, adapted, changes, words):
    tiny.edit_json(tmp_path / "lora/adapter_config.json", **changes)
    assert words in refusal(tmp_path / "lora")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {k.replace("layers", "blocks"): v for k, v in t.items()}, "has no blocks.0"),
        (lambda t: {k: v for k, v in t.items() if "1.mlp.up_proj.lora_B" not in k}, "lacks lora_B"),
        (lambda t: {k: v[:, :3].clone() for k, v in t.items()}, "has the shape"),
        (lambda _: {}, "no tensors"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, adapted, change, words):
    path = tmp_path / "lora/adapter_model.safetensors"
    save_file(change(load_file(path)), path)
    assert words in refusal(tmp_path / "lora")


def test_an_adapter_beside_a_whole_model_is_not_applied_in_silence(tmp_path, adapted):
    adapted.save_pretrained(tmp_path / "base")
    with pytest.warns(umbel.UmbelWarning, match="whole model and an adapter"):
        assert umbel.load(tmp_path / "base").info.adapter is None


@pytest.mark.hub
def test_a_base_on_the_hub(tmp_path):
    model = train(oracle.load("openai-community/gpt2"), tmp_path, {})
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "openai-community/gpt2"
    completion = umbel.load(tmp_path).generate(IDS, max_tokens=8).completions[0]
    assert oracle.all_tokens(completion) == oracle.greedy(model.base_model.model, IDS, 8)
