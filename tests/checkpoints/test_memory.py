"""A model that cannot fit says so before it is read, with a dtype that would fit."""

import os
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import umbel
from tests.support import tiny
from tests.support.hub_models import llama_like, save
from tests.support.refusals import refusal
from umbel import host
from umbel.checkpoints.memory import check_memory, weight_bytes
from umbel.model.experts import Experts
from umbel.model.ops import Parameter

pytestmark = pytest.mark.filterwarnings("ignore:.*runs through transformers")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    save(llama_like(**sizes), folder := tmp_path_factory.mktemp("wide"))
    return folder


@pytest.fixture
def machine(monkeypatch):
    def give(memory, swap=0):
        monkeypatch.setattr(host, "memory_bytes", lambda: int(memory))
        monkeypatch.setattr(host, "swap_bytes", lambda: int(swap))

    return give


@pytest.mark.parametrize(("share", "dtype"), [(0.9, "bfloat16"), (0.45, "int8"), (0.2, "int4")])
def test_the_dtype_that_is_advised_fits(wide, machine, share, dtype):
    machine(memory := share * (wide / "model.safetensors").stat().st_size)
    words = re.search(r"in float32, .* dtype='(\w+)' \((.*) MB", refusal(wide))
    assert words[1] == dtype
    taken = umbel.load(wide, dtype=dtype, cache_memory="1MB").info.weight_bytes
    assert float(words[2]) * 1e6 <= taken <= memory  # the stated size is without padding


def test_the_weights_are_not_read(wide, machine, monkeypatch):
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: counts.append(read(*a)) or counts[-1])
    machine(1000)
    assert "No dtype fits, since int4 takes" in refusal(wide)
    assert sum(counts) < (wide / "model.safetensors").stat().st_size / 10


def test_with_enough_swap_it_loads_and_warns(wide, machine):
    machine(6e6, swap=6e6)
    with pytest.warns(umbel.UmbelWarning, match="swapped.*dtype='bfloat16'"):
        assert umbel.load(wide).generate("Once", max_tokens=2, ignore_eos=True).text


def test_the_fallback_is_advised_no_integers(tmp_path, machine):
    model = save(transformers.BloomConfig(vocab_size=tiny.VOCAB, hidden_size=128), tmp_path)
    machine(3 * model.num_parameters())
    assert "dtype='bfloat16'" in refusal(tmp_path)
    assert umbel.load(tmp_path, dtype="bfloat16").info.weight_bytes == 2 * model.num_parameters()
    machine(1.5 * model.num_parameters())
    assert "No dtype fits, since bfloat16" in refusal(tmp_path)


def test_mxfp4_counts_as_it_is_loaded(tmp_path, machine):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 8, "num_local_experts": 4}
    model, path = save(llama_like("gpt_oss", **sizes), tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full(groups, 120, dtype=torch.uint8)
    save_file(tensors, path)
    machine(memory := 1.7 * model.num_parameters())
    assert path.stat().st_size < memory
    size = f"{2 * model.num_parameters() / 1e6:.1f} MB"
    assert re.search(f"{size} in bfloat16.*dtype='int8'", refusal(tmp_path, dtype="bfloat16"))
    info = umbel.load(tmp_path, backend="native", cache_memory="1MB").info
    assert info.dtype == "mxfp4"
    assert info.weight_bytes <= memory


def test_every_expert_counts_and_the_router_stays_wide():
    parameters = Experts(64, 96, count=8, top_k=2, activation="silu").find(Parameter)
    experts, router = 8 * 3 * 64 * 96, 8 * 64
    assert weight_bytes(parameters, "bfloat16") == 2 * (experts + router)
    assert weight_bytes(parameters, "int4") == experts * 4.5 / 8 + 2 * router


def test_a_gpu_goes_by_its_free_memory_and_its_share():
    parameters, gpu = [Parameter("w", (10**5, 10**5))], ("cuda:0", 15 * 10**9)
    with pytest.raises(umbel.CapacityError, match=r"cuda:0 has 15.00 GB free. No dtype fits"):
        check_memory("m", parameters, "float32", gpu=gpu)
    with pytest.raises(umbel.CapacityError, match=r"20.00 GB in float32 on each .*'bfloat16'"):
        check_memory("m", parameters, "float32", gpu=gpu, ranks=2)
    check_memory("m", parameters, "float32", gpu=gpu, ranks=4)
