"""Models that Umbel has no family for, loaded through transformers and held to it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

import umbel
from tests.checkpoints.test_adapters import train
from tests.server.serving import CHAT, HI, in_thread
from tests.support import oracle, tiny
from tests.support.agreement import RAGGED
from tests.support.hub_models import IDS, assert_same, llama_like, randomise, save, t5
from tests.support.refusals import refusal
from umbel import OptionError, UmbelWarning, extras
from umbel.cli.main import main

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(runs through transformers|so it runs without)", "ignore::UserWarning:peft"
)


def config_of(kind, **fields):
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    return transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCAB, **ids | fields)


def both_stacks(**sizes):
    return {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}


SIZES = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3}
SMALL = {"head_dim": 6, "num_key_value_heads": 1, "intermediate_size": 20}
STATE = {"state_size": 5, "n_groups": 1, "chunk_size": 8}
CONFIGS = {
    "falcon": config_of("falcon", **SIZES),
    "bloom": config_of("bloom", hidden_size=36, n_head=3),
    "opt": config_of("opt", ffn_dim=51, word_embed_proj_dim=20, **SIZES),
    "mamba": config_of("mamba", hidden_size=18, num_hidden_layers=2, state_size=5),
    # Its config has an infinity.
    "mamba2": config_of(
        "mamba2", hidden_size=18, num_hidden_layers=1, num_heads=4, head_dim=9, **STATE
    ),
    "olmoe": config_of(
        "olmoe", intermediate_size=20, num_experts=5, num_experts_per_tok=2, **SIZES
    ),
    "pegasus": config_of(
        "pegasus",
        d_model=36,
        decoder_start_token_id=0,
        forced_eos_token_id=None,
        max_position_embeddings=99,
        **both_stacks(layers=2, attention_heads=3, ffn_dim=51),
    ),
}


@pytest.fixture(scope="module")
def saved_opt(tmp_path_factory):
    save(CONFIGS["opt"], folder := tmp_path_factory.mktemp("opt"))
    return folder


@pytest.fixture
def opt(saved_opt, tmp_path):
    return shutil.copytree(saved_opt, tmp_path / "opt")


def expected_logprobs(model, prompt, tokens):
    if model.config.is_encoder_decoder:
        rows = oracle.logprobs(model, [0, *tokens[:-1]], source=prompt)
    else:
        rows = oracle.logprobs(model, prompt + tokens[:-1])[len(prompt) - 1 :]
    return rows[np.arange(len(tokens)), tokens]


@pytest.mark.parametrize("name", CONFIGS)
def test_against_transformers(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    with pytest.warns(UmbelWarning, match=f"no family '{name}'. That is slower"):
        lm = umbel.load(tmp_path)
    assert (lm.info.backend, lm.info.family) == ("transformers", name)
    assert lm.info.parameters == model.num_parameters()
    assert (lm.info.experts, lm.info.experts_per_token) == ((5, 2) if name == "olmoe" else (0, 0))
    assert_same(lm, model)
    samples = lm.generate(RAGGED[:4], n=3, temperature=1.0, seed=0, max_tokens=6, ignore_eos=True)
    for prompt, result in zip(RAGGED, samples, strict=False):
        for sample in result.completions:
            expected = expected_logprobs(model, prompt, sample.tokens)
            assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-3)
    targets = [[5], [6, 7, 8], IDS[:9]]
    for target, scored in zip(targets, lm.score(IDS, targets).completions, strict=True):
        assert abs(scored.score - expected_logprobs(model, IDS, target).sum()) < 1e-3
    model.generation_config.use_cache = False  # so that the oracle owes nothing to a cache
    oracle.assert_same_beams(lm, model, IDS[:20], width=4, n=3, max_tokens=6, ends=[1, 2])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (llama_like(hidden_act="mish"), "'mish' in hidden_act"),
        (llama_like(rope_scaling={"rope_type": "dynamic", "factor": 2.0}), "'dynamic' in rope_"),
        (t5(feed_forward_proj="mish"), "'mish' in dense_act_fn"),
    ],
)
def test_a_field_that_a_family_does_not_implement(tmp_path, config, reason):
    model = save(config, tmp_path)
    with pytest.warns(UmbelWarning, match=reason):
        assert_same(umbel.load(tmp_path), model)
    assert reason in refusal(tmp_path, OptionError, backend="native")


def test_a_mistral_with_windows_in_some_layers(tmp_path):
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
    model = save(config_of("ministral", **SIZES | windows | SMALL), tmp_path)
    tiny.edit_json(tmp_path / "config.json", model_type="mistral")
    assert_same(umbel.load(tmp_path, backend="transformers"), model)


def test_an_encoder_decoder_that_starts_with_bos_and_keeps_its_cache(tmp_path, recwarn):
    stack = {"vocab_size": tiny.VOCAB, "bos_token_id": 2, "sliding_window": 9} | SIZES | SMALL
    config = transformers.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=tiny.VOCAB)
    model = save(config, tmp_path)
    lm = umbel.load(tmp_path)
    assert not [each for each in recwarn if "runs without" in str(each.message)]
    oracle.assert_same_beams(lm, model, IDS[:20], width=3, n=3, max_tokens=12, ends=[1])


def test_the_text_tower_of_a_model_that_takes_images(tmp_path):
    text = llama_like(eos_token_id=7)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, intermediate_size=8, **SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    model = randomise(transformers.LlavaForConditionalGeneration(config)).eval()
    model.save_pretrained(tiny.write_tokenizer(tmp_path))
    (tmp_path / "generation_config.json").unlink()
    lm = umbel.load(tmp_path)
    assert 7 in lm.eos_token_ids
    assert_same(lm, model)


def test_a_cap_on_attention_scores_is_kept(tmp_path):
    save(config_of("vaultgemma", attn_logit_softcapping=0.1, **SIZES | SMALL), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_same(umbel.load(tmp_path), model)


def test_a_family_of_umbels_own_can_be_sent_there(llama_folder, recwarn):
    lm = umbel.load(llama_folder, backend="transformers")
    assert not [each for each in recwarn if each.category is UmbelWarning]
    assert_same(lm, module := oracle.load(llama_folder))
    live = umbel.from_torch(module, llama_folder, backend="transformers")
    assert lm.info.backend == live.info.backend == "transformers"
    shapes = "layers", "width", "feed_forward_width", "heads", "kv_heads", "head_size"
    native = umbel.load(llama_folder).info
    assert [getattr(lm.info, name) for name in shapes] == [getattr(native, name) for name in shapes]


@pytest.mark.parametrize(
    "option",
    [
        *({"dtype": "int8"}, {"dtype": "int4"}, {"backend": "native"}, {"backend": "torch"}),
        *({"tensor_parallel": 2}, {"compile": True}, {"cache_memory": "1GB"}, {"revision": "a"}),
        {"kernels": "portable"},
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(saved_opt, option):
    assert f"{next(iter(option))}=" in refusal(saved_opt, OptionError, **option)


def test_the_other_options_are_honoured(opt, llama_folder):
    model = oracle.load(opt, "bfloat16")
    torch.save(load_file(opt / "model.safetensors"), opt / "other.bin")
    for name in "model.safetensors", "tokenizer.json":
        (opt / name).write_text("damaged")
    files = {"checkpoint": "other.bin", "tokenizer": llama_folder}
    lm = umbel.load(
        opt, dtype="bfloat16", device="cpu", threads=1, chat_template="{{ 1 }}", **files
    )
    assert (lm.info.dtype, lm.info.device, lm.info.threads) == ("bfloat16", "cpu", 1)
    assert lm.info.weight_bytes == 2 * model.num_parameters()
    assert lm.encode(HI) == lm.encode("1")
    logprobs = torch.from_numpy(lm.prefill(IDS).logits).log_softmax(0)
    assert_allclose(logprobs, oracle.logprobs(model, IDS)[-1], rtol=0, atol=0.05)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["project_out"]}])
def test_an_adapter(saved_opt, tmp_path, settings):
    model = train(oracle.load(saved_opt), tmp_path, settings)
    assert_same(umbel.load(saved_opt, adapter=tmp_path), model)
    assert_same(umbel.load(tmp_path), model)


@pytest.mark.parametrize("step", ["", "checkpoint-3"])
def test_an_adapter_with_new_tokens(saved_opt, tmp_path, step):
    base = oracle.load(saved_opt)
    base.resize_token_embeddings(tiny.VOCAB + 1)
    model = train(base, tmp_path / step, {}, save_embedding_layers=True)
    tokenizer = tiny.Tokenizer.from_str(tiny.byte_level_tokenizer())
    tokenizer.add_special_tokens(["<new>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lm = umbel.load(tmp_path / step)
    assert lm.encode("<new>") == [tiny.VOCAB]
    assert_same(lm, model)


def test_an_adapter_that_cannot_apply(saved_opt, tmp_path):
    train(oracle.load(saved_opt), lora := tmp_path / "lora", {})
    tensors = load_file(lora / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), lora / "adapter_model.safetensors")
    assert "lacks" in refusal(saved_opt, adapter=lora)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(oracle.load(saved_opt), prompt).save_pretrained(tmp_path / "prompt")
    assert "adds tokens to the prompt" in refusal(saved_opt, adapter=tmp_path / "prompt")


@pytest.mark.parametrize("package", ["transformers", "torch"])
def test_the_install_command(saved_opt, monkeypatch, package):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == package else name)
    message = refusal(saved_opt)
    assert "'opt'" in message
    assert message.endswith(f"-m pip install '{extras.PACKAGES[package][1]}'")


def test_code_that_comes_with_a_model_is_never_run(opt):
    model, mark = oracle.load(opt), opt / "ran"
    (opt / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(opt / "config.json", auto_map=classes)
    assert_same(umbel.load(opt), model)
    (opt / "tokenizer.json").unlink()
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    tiny.edit_json(opt / "tokenizer_config.json", **own)
    assert "tokenizer" in refusal(opt)
    tiny.edit_json(opt / "config.json", model_type="own")
    assert "never runs the code" in refusal(opt)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 3}, "they lack model.decoder.layers.2."),
        ({"num_hidden_layers": 1}, "no place for model.decoder.layers.1."),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"ffn_dim": 50}, "another shape to model.decoder.layers.0.fc1"),
        ({"tie_word_embeddings": False}, "they lack lm_head.weight"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "bert"}, "does not write text"),
        ({"model_type": "vit"}, "does not write text"),
    ],
)
def test_a_config_that_would_talk_nonsense(opt, changes, words):
    tiny.edit_json(opt / "config.json", **changes)
    assert words in refusal(opt)


def test_a_model_that_attends_to_later_tokens(tmp_path):
    save(config_of("bert-generation", intermediate_size=9, **SIZES), tmp_path)
    assert "attends to later ones" in refusal(tmp_path)


def test_damaged_weights(opt):
    tensors, name = load_file(opt / "model.safetensors"), "model.decoder.layers.0.fc1.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, opt / "model.safetensors")
    assert "fc1.weight" in refusal(opt)
    save_file(tensors | {name: tensors[name] * 0}, opt / "model.safetensors")
    with pytest.warns(UmbelWarning, match="only zeros .*fc1.weight"):
        umbel.load(opt)


def test_shards_that_are_overwritten_later(tmp_path):
    save(CONFIGS["opt"], tmp_path, max_shard_size="20KB")
    lm, files = umbel.load(tmp_path), list(tmp_path.glob("*.safetensors"))
    before = lm.generate(IDS, max_tokens=3, seed=0)
    assert len(files) > 2
    for file in files:
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert lm.generate(IDS, max_tokens=3, seed=0) == before


def test_a_tokenizer_that_only_its_class_can_read(opt):
    """As OPT's own: a vocabulary and merges, and a setting that adds BOS."""
    tiny.Tokenizer.from_str(tiny.byte_level_tokenizer()).model.save(str(opt))
    (opt / "tokenizer.json").unlink()
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "unk_token": "</s>"}
    tiny.edit_json(opt / "tokenizer_config.json", **settings)
    expected = transformers.AutoTokenizer.from_pretrained(opt).encode(tiny.TEXT)
    assert umbel.load(opt).encode(tiny.TEXT) == expected
    assert expected[0] == tiny.BOS


def test_a_trainers_step_takes_the_tokenizer_above_it(opt):
    expected = umbel.load(opt).encode(tiny.TEXT)
    (step := opt / "checkpoint-3").mkdir()
    for name in "config.json", "model.safetensors":
        (opt / name).rename(step / name)
    assert umbel.load(step).encode(tiny.TEXT) == expected


def test_the_context(saved_opt, tmp_path):
    with pytest.raises(OptionError, match="above the model's context, 2048"):
        umbel.load(saved_opt).generate(IDS, context_length=2049)
    save(CONFIGS["bloom"], tmp_path)  # it has no limit
    assert umbel.load(tmp_path).generate(IDS, context_length=5000, max_tokens=1).completions


@pytest.fixture
def command(opt, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["umbel", *words, "-m", str(opt)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output.out + output.err

    return run


def test_the_commands_and_the_server(command, saved_opt):
    lm = umbel.load(saved_opt)
    assert lm.generate("Once", max_tokens=5).text in command("generate", "Once", "--max-tokens=5")
    beams = lm.beam_search("Once", width=3, max_tokens=5)
    assert beams.text in command("beam", "Once", "--width=3", "--max-tokens=5")
    assert "the model's own" in command("info")
    with in_thread(lm) as site:
        reply = site.ask(CHAT, {"messages": HI, "max_tokens": 5, "temperature": 0}).json
    assert reply["choices"][0]["message"]["content"] == lm.generate(HI, max_tokens=5).text


def test_a_job_resumes_on_the_same_model_only(command, opt):
    Path("in.txt").write_text("One\nTwo\nThree\n")
    job, output = ("batch", "in.txt", "out.jsonl", "--max-tokens=4"), Path("out.jsonl")
    command(*job)
    lines = output.read_text().splitlines(keepends=True)
    output.write_text(lines[0])
    record = Path("out.jsonl.job")
    record.write_text(record.read_text().replace(f'"{transformers.__version__}"', '"4.0"'))
    assert "began with transformers 4.0" in command(*job)
    rows = lines, output.read_text().splitlines()
    before, after = ([json.loads(r)["completions"][0]["text"] for r in each] for each in rows)
    assert after == before
    tiny.edit_json(opt / "config.json", activation_function="gelu")
    assert "a different model" in command(*job, status=2)
