"""Which back end a load takes, and what it refuses."""

import sys

import pytest
import torch

import umbel
from benchmarks.provenance import cpu_features
from tests.support.refusals import refusal
from tests.support.shell import run
from umbel import CapacityError, OptionError
from umbel.api import loading
from umbel.backends.pytorch import devices, network
from umbel.options import LoadOptions


def placed(**options):
    return tuple(loading.place(LoadOptions.parse(options)))


def test_a_machine_with_no_gpu_does_not_import_torch(llama_folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = (
        "import sys, umbel; print(umbel.load(sys.argv[1]).info.backend, 'torch' in sys.modules)"
    )
    assert run([sys.executable, "-c", program], llama_folder)[0] == "native False\n"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it would now raise
    assert placed() == ("native", "cpu")


def test_auto_takes_a_gpu_where_the_options_allow(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(loading, "_GPU_FILES", [__file__])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert placed() == placed(compile=True) == placed(backend="torch") == ("torch", "cuda")
    for options in {"dtype": "int8"}, {"dtype": "int4"}, {"backend": "native"}, {"device": "cpu"}:
        assert placed(**options) == ("native", "cpu")
    assert placed(device=torch.device("cuda", 1)) == ("torch", "cuda:1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (placed(), placed(tensor_parallel=2)) == (("native", "cpu"), ("torch", "cpu"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:99"}, ["device='cuda:99'"]),
        ({"device": "gpu"}, ["device='gpu'", "cuda:N"]),
        ({"backend": "torch", "dtype": "int8"}, ["dtype='int8'", "bfloat16"]),
        ({"device": "cuda", "dtype": "int4"}, ["dtype='int4'", "device='cuda'"]),
        ({"device": "mps", "backend": "native"}, ["device='mps'", "native"]),
        ({"tensor_parallel": 2, "backend": "native"}, ["tensor_parallel=2", "native"]),
        ({"tensor_parallel": 7}, ["tensor_parallel=7", "6 or fewer"]),
        ({"kernels": "triton", "device": "cpu"}, ["kernels='triton'", "NVIDIA"]),
        ({"kernels": "triton", "tensor_parallel": 2}, ["kernels='triton'", "tensor_parallel"]),
        ({"kernels": "portable", "dtype": "int8"}, ["kernels='portable'", "dtype='int8'"]),
        ({"backend": "torch", "cache_memory": 100}, ["cache_memory=100", "11264 bytes"]),
    ],
)
def test_refusals(llama_folder, options, words):
    message = refusal(llama_folder, OptionError, **options)
    assert all(word in message for word in words), message


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_absent_device_is_refused_before_the_model_is_sought(device, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert 'device="cpu"' in refusal(tmp_path / "missing", OptionError, device=device)


def test_without_pytorch(llama_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "install 'torch>=2.6,<3'" in refusal(llama_folder, OptionError, device="cuda")
    with pytest.raises(OptionError, match="install 'torch>="):
        umbel.from_torch(print, None)


def test_a_device_that_lacks_bfloat16(llama_folder, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    assert "float16" in refusal(llama_folder, OptionError, backend="torch", dtype="bfloat16")


def test_out_of_memory_names_cache_memory_and_the_model_lives_on(llama_folder, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert "cache_memory" in refusal(
        llama_folder, CapacityError, backend="torch", cache_memory=2**62
    )
    lm = umbel.load(llama_folder, backend="torch")
    expected = lm.generate("Once", max_tokens=4).text
    with monkeypatch.context() as patch:
        patch.setattr(network.Architecture, "forward", overflow)
        with pytest.raises(CapacityError, match="cache_memory"):
            lm.generate("Once")
    assert lm.generate("Once", max_tokens=4).text == expected


def test_the_pool_is_sized_from_the_free_memory(llama_folder, monkeypatch):
    gpu = umbel.load(llama_folder, backend="torch")._thread.engine.runner.network
    gpu.device = torch.device("cuda", 0)

    def share(free, **options):
        monkeypatch.setattr(devices, "free_bytes", lambda _: free)
        return gpu.pages_in(None, **options) * gpu.page_bytes / free

    assert 0.5 < share(2 * 10**9) < 0.9
    assert 0.2 < share(2 * 10**9, modest=True) <= 0.25
    assert 0.2 < share(10**8) <= 0.25
    with pytest.raises(CapacityError, match="cache_memory"):
        share(1000)


def test_info_says_which_kernels_run_and_compile_is_still_accepted(llama_folder, shared_model):
    with pytest.warns(umbel.UmbelWarning, match="compile=True has no effect"):
        portable = umbel.load(llama_folder, compile=True)
    facts = [
        (m.info.kernels, m.info.bit_identical, m.info.compiled) for m in (shared_model, portable)
    ]
    assert facts == [("native", True, False), ("portable", False, False)]


def test_info_and_threads(llama_folder):
    with umbel.load(llama_folder, backend="torch", threads=3) as lm:
        seen = []
        lm.generate(
            "a", max_tokens=1, processors=lambda _, x: seen.append(torch.get_num_threads()) or x
        )
    assert (lm.info.backend, lm.info.device, lm.info.threads, seen) == ("torch", "cpu", 3, [3])
    assert 0 <= lm.info.weight_bytes - 4 * lm.info.parameters < 100


@pytest.mark.skipif("avx512f" not in cpu_features(), reason="oneDNN emulates it only on AVX-512")
def test_emulated_bfloat16_counts_as_slow():
    slow = devices.multiplies_slowly(torch.bfloat16, torch.device("cpu"))
    assert slow == ("avx512_bf16" not in cpu_features())
