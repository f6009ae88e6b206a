"""Files in odd but valid forms load the same. Broken ones give an error that names the cause."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from umbel import CheckpointError, OptionError


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, shared_model, encoding):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    chat = [{"role": "user", "content": "Café"}]
    assert umbel.load(folder).generate(chat, seed=0) == shared_model.generate(chat, seed=0)


def test_a_weights_file_as_the_source_and_a_tokenizer_from_elsewhere(folder, llama_folder):
    (folder / "tokenizer.json").unlink()
    weights = (folder / "model.safetensors").rename(folder / "step_900.safetensors")
    assert "no tokenizer.json" in refusal(folder)
    expected = umbel.load(llama_folder).generate("Once", seed=0)
    for source, tokenizer in (weights, llama_folder), (folder, llama_folder / "tokenizer.json"):
        assert umbel.load(source, tokenizer=tokenizer).generate("Once", seed=0) == expected


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "adapter_config.json", "chat_template.jinja"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    ],
)
def test_a_link_to_nothing_is_not_taken_for_no_file(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../blobs/lost")
    if name == "adapter_config.json":
        with pytest.warns(umbel.UmbelWarning, match="and an adapter"):
            umbel.load(folder)
    else:
        assert f"{name} links to ../blobs/lost, which is missing" in refusal(folder)


def test_only_token_ids_come_from_the_generation_config(folder, shared_model):
    settings = {"eos_token_id": [1, 2], "do_sample": True, "repetition_penalty": 9.0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    lm = umbel.load(folder)
    assert lm.eos_token_ids == [1, 2]
    options = {"ignore_eos": True, "seed": 0}
    assert lm.generate("Once", **options) == shared_model.generate("Once", **options)


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tmp_path):
    lm = umbel.load(tiny.write_llama(tmp_path, vocab=2 * tiny.VOCAB))
    result = lm.generate("Once", n=20, temperature=5, max_tokens=30, never_end=True)
    assert max(max(completion.tokens) for completion in result.completions) < tiny.VOCAB


def test_a_tokenizer_larger_than_the_model(tmp_path):
    assert "351 tokens, but the model only 300" in refusal(tiny.write_llama(tmp_path, vocab=300))


@pytest.mark.parametrize("size", [0, 5, 200, -1])
def test_a_cut_off_weights_file(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    assert "model.safetensors is cut off" in refusal(folder)


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "novel"}, "'novel'"),
        ({"model_type": None}, "model_type"),
        ({"hidden_size": 40}, "embed_tokens.weight has the shape (351, 42), not (351, 40)"),
        ({"num_hidden_layers": 3}, "lack layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "no place for layers.1."),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"hidden_act": "novel"}, "'novel'"),
        ({"rope_scaling": {"type": "novel", "factor": 2}}, "'novel'"),
        ({"rope_interleaved": "yes"}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_config_that_is_wrong_or_unsupported(folder, changes, words):
    tiny.edit_json(folder / "config.json", **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\x80\x81"])
def test_a_broken_json_file(folder, name, content):
    (folder / name).write_bytes(content)
    assert name in refusal(folder)


def test_integer_weights(folder):
    edit_weights(folder, lambda t: t.update({"model.norm.weight": np.ones(42, np.int8)}))
    assert "norm.weight" in refusal(folder)


def test_nan_weights_are_an_error_and_not_text(folder):
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].put(3, np.nan))
    lm = umbel.load(folder)
    for call in lm.generate, lm.prefill:
        with pytest.raises(CheckpointError, match="not finite"):
            call("Once")


@pytest.mark.parametrize(
    ("shard", "words"),
    [("b.safetensors", "is missing"), ("../b.safetensors", "outside its folder")],
)
def test_a_bad_shard(folder, shard, words):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert words in refusal(folder)


def test_things_that_are_not_models(folder, tmp_path):
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert "Give the model's folder" in refusal(folder / "config.json")
    assert "no weights" in refusal(tmp_path)
    assert "not a folder, a file or a hub name" in refusal("two words")
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)
    (folder / "model.gguf").write_bytes(b"GGUF" + bytes(40))
    assert "GGUF" in refusal(folder / "model.gguf")


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int3"},
        {"device": "tpu"},
        {"backend": "onnx"},
        {"threads": 0},
        {"cache_memory": "plenty"},
        {"cache_memory": 100},
        {"tensor_parallel": 0},
        {"compile": True, "backend": "native"},
        {"adapter": ""},
        {"revision": "main"},
        {"chat_template": "no-such-file.jinja"},
        {"thread": 2},
        {"tokenizer": ""},
    ],
)
def test_a_load_option_is_honoured_or_refused_by_name(llama_folder, option):
    assert next(iter(option)) in refusal(llama_folder, OptionError, **option)


@pytest.mark.parametrize(("size", "expected"), [("2MB", 2e6), ("1.5 MiB", 1.5 * 2**20), (3e6, 3e6)])
def test_cache_memory(llama_folder, size, expected):
    info = umbel.load(llama_folder, cache_memory=size).info
    assert 0 <= expected - info.cache_bytes < info.cache_bytes / info.cache_tokens * 32
