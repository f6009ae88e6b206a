"""A download that set aside its file's room and then stopped is named. Honest zeros are not."""

import os
import re
import sys
import warnings

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import umbel
from tests.support import hub_models, tiny
from tests.support.shell import run
from tests.support.trained import Plain, write_run
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.options import LoadOptions

EMBEDDING, LAYER = "model.embed_tokens.weight", "model.layers.1.{}.weight"


def heard(folder, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        umbel.load(folder, **options).close()
    return [str(each.message) for each in caught if each.category is umbel.UmbelWarning]


def zero_the_end(path, count=None):
    """By default, the second half."""
    data = path.read_bytes()
    count = count or len(data) // 2
    path.write_bytes(data[:-count] + bytes(count))


def zero(folder, *parts):
    tensors = load_file(folder / "model.safetensors")
    for name, rows in parts:
        tensors[name][rows] = 0
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_second_half_is_zeros(tmp_path, backend):
    zero_the_end(tiny.write_llama(tmp_path) / "model.safetensors")
    [warning] = heard(tmp_path, backend=backend)
    named = re.search(r"model.safetensors has only zeros in all of (\S+_proj.weight),", warning)
    assert not load_file(tmp_path / "model.safetensors")[f"model.{named[1]}"].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hole_that_starts_within_the_last_matrix(tmp_path, dtype):
    hub_models.save(hub_models.gpt2(), tmp_path, dtype)
    zero_the_end(tmp_path / "model.safetensors", 3001)
    [warning] = heard(tmp_path)
    assert "zeros in rows 335 to 350 of wte.weight." in warning


def test_a_hole_that_takes_only_the_last_norm(tmp_path):
    zero_the_end(tiny.write_llama(tmp_path) / "model.safetensors", 4 * 42)
    [warning] = heard(tmp_path)
    assert "zeros in all of norm.weight." in warning


def test_a_hole_in_the_format_from_before_pytorch_1_6(tmp_path):
    path = write_run(tmp_path, Plain(tiny.VOCAB + 1)) / "latest.pt"
    saved = torch.load(path)
    state = saved["model_state_dict"]
    flat = torch.cat([tensor.ravel() for tensor in state.values()])  # one storage, so one length
    for name, part in zip(state, flat.split([t.numel() for t in state.values()]), strict=True):
        state[name] = part.view(state[name].shape)
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    zero_the_end(path)
    [warning] = heard(tmp_path)
    assert "all of head.weight" in warning


def wide_llama(folder):
    path = tiny.write_llama(folder) / "model.safetensors"
    sizes = {42: 512, 75: 8192}
    tensors = load_file(path).items()
    save_file({k: np.ones([sizes.get(n, n) for n in t.shape], "f2") for k, t in tensors}, path)
    tiny.edit_json(folder / "config.json", hidden_size=512, intermediate_size=8192)
    return folder


def test_a_hole_in_the_middle_of_a_large_matrix(tmp_path):
    [warning] = heard(zero(wide_llama(tmp_path), (LAYER.format("mlp.up_proj"), slice(2000, 5000))))
    assert "rows 3072 to 4095 of layers.1.mlp.up_proj.weight" in warning


def test_sound_weights_are_hardly_read(tmp_path, monkeypatch):
    wide_llama(tmp_path)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: counts.append(preadv(*a)) or counts[-1])
    open_checkpoint(str(tmp_path), LoadOptions.parse({}))
    assert 0 < sum(counts) < (tmp_path / "model.safetensors").stat().st_size / 200


@pytest.mark.parametrize(
    "parts",
    [
        [(EMBEDDING, slice(tiny.VOCAB, None))],
        [(EMBEDDING, slice(tiny.VOCAB - 3, None)), (EMBEDDING, 0)],
        [(LAYER.format(name), ...) for name in ("self_attn.o_proj", "mlp.down_proj")],
        [(LAYER.format("mlp.up_proj"), slice(-8, None))],
    ],
    ids=["padded vocabulary", "untrained tokens", "a new layer", "padded width"],
)
def test_honest_zeros(tmp_path, parts):
    assert heard(zero(tiny.write_llama(tmp_path, vocab=512), *parts)) == []


@pytest.mark.parametrize(
    "config", [hub_models.gpt2(), hub_models.llama_like("gemma3_text", head_dim=8), hub_models.t5()]
)
def test_a_model_as_training_starts_it(tmp_path, config):
    """Its biases are zeros, and so are Gemma's gains."""
    hub_models.oracle.auto_class(config).from_config(config).save_pretrained(tmp_path)
    assert heard(tiny.write_tokenizer(tmp_path)) == []


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_may_start_as_zeros_and_hides_no_hole(tmp_path):
    model = hub_models.save(hub_models.llama_like(), base := tmp_path / "base")
    config = peft.LoraConfig(target_modules=["embed_tokens", "up_proj"])
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(lora := tmp_path / "lora")
    assert heard(base, adapter=str(lora)) == []

    hub_models.randomise(adapted).save_pretrained(lora)
    sound = (base / "model.safetensors").read_bytes()
    [warning] = heard(zero(base, (LAYER.format("mlp.up_proj"), ...)), adapter=str(lora))
    assert "all of layers.1.mlp.up_proj.weight" in warning

    (base / "model.safetensors").write_bytes(sound)
    zero_the_end(lora / "adapter_model.safetensors", 4000)
    [warning] = heard(base, adapter=str(lora))
    assert re.search(r"lora.* has only zeros in all of \S+lora_A", warning)


def test_a_job_warns_once(tmp_path):
    zero_the_end(tiny.write_llama(tmp_path) / "model.safetensors")
    (tmp_path / "in.txt").write_text("Once\n")
    command = [sys.executable, "-W", "always", "-m", "umbel", "batch", "--max-tokens", "1"]
    _, said = run(command, tmp_path / "in.txt", tmp_path / "out", "-m", tmp_path)
    assert said.count("has only zeros") == 1
