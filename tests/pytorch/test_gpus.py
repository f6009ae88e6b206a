"""What only a GPU can show. The tests of draws and of decoding also run on any that is there."""

import pytest
import torch

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.support import oracle
from tests.support.agreement import assert_agree
from tests.support.gpus import CUDA, MPS, TWO_CUDA
from tests.support.hub_models import IDS, assert_same, save

SMALL = {"cache_memory": "64MB"}


@pytest.mark.parametrize("device", [CUDA, MPS])
def test_every_family(tmp_path, device):
    for number, config in enumerate(CONFIGS.values()):
        model = save(config, tmp_path / str(number))
        with umbel.load(tmp_path / str(number), device=device, **SMALL) as lm:
            assert_same(lm, model)


@pytest.mark.parametrize("device", [CUDA, MPS])
def test_the_tokens_of_the_cpu_and_16_bits_near_them(llama_folder, shared_model, device):
    assert_agree(umbel.load(llama_folder, device=device, **SMALL), shared_model)
    for dtype in "float16", "bfloat16":
        lm = umbel.load(llama_folder, device=device, dtype=dtype, **SMALL)
        assert lm.perplexity(IDS) == pytest.approx(shared_model.perplexity(IDS), rel=0.05)


@pytest.mark.parametrize("device", [CUDA])
def test_the_pool_fits_the_free_memory_and_is_given_back(llama_folder, device):
    with pytest.raises(umbel.CapacityError, match="cache_memory"):
        umbel.load(llama_folder, device=device, cache_memory="100TB")
    before = torch.cuda.memory_allocated()
    with umbel.load(llama_folder, device=device) as lm:
        assert torch.cuda.memory_allocated() - before > lm.info.cache_bytes > 0
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("device", [CUDA, MPS])
def test_a_module_stays_on_its_gpu(llama_folder, shared_model, device):
    module = oracle.load(llama_folder).to(device)
    fast = umbel.from_torch(module, llama_folder)
    assert (fast.info.backend, fast.info.device[:3]) == ("torch", device[:3])
    for lm in fast, umbel.from_torch(lambda ids: module(ids.to(device)), llama_folder):
        assert_agree(lm, shared_model, [IDS], ["samples", "beams"])


@pytest.mark.parametrize("device", [TWO_CUDA])
def test_nccl(llama_folder, shared_model, device):
    with umbel.load(llama_folder, device=device, tensor_parallel=2, **SMALL) as lm:
        assert_agree(lm, shared_model, [IDS], ["greedy", "beams"])
        lm._thread.engine.runner._team._processes[0].kill()
        with pytest.raises(umbel.UmbelError, match="Rank 1"):
            lm.generate(IDS, max_tokens=200, ignore_eos=True)
