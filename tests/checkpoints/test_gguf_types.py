"""What a GGUF file's types are kept in, by the back end and the dtype."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import umbel
from tests.support.blocks import MIXED, mixed_llama, values_of
from tests.support.refusals import refusal
from tests.support.tiny import random_ids
from umbel import host

pytestmark = pytest.mark.filterwarnings("error::umbel.UmbelWarning")

IDS = random_ids(40)


def logits(source, **options):
    with umbel.load(source, **options) as lm:
        return lm.prefill(IDS).logits


def dequantised(contents, path):
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, tuple):
            contents.tensors[name] = values_of(tensor[1].name, tensor[0])
    return contents.write(path)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return mixed_llama().write(tmp_path_factory.mktemp("mixed") / "model.gguf")


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return logits(dequantised(mixed_llama(), tmp_path_factory.mktemp("exact") / "model.gguf"))


def test_the_blocks_run_as_they_are(file, exact):
    info = umbel.load(file).info
    assert (info.dtype, info.checkpoint_dtype) == ("q6_k", "q6_k")
    # Half of this is padding, in matrices so small. bfloat16 takes over half of float32's size.
    assert info.weight_bytes < umbel.load(file, dtype="float32").info.weight_bytes * 0.35
    # Rounding the activations costs 1.0 to 1.3%, by the instruction set.
    assert 0 < np.sqrt(np.mean((logits(file) - exact) ** 2)) < 0.015 * exact.std()


def test_a_dtype_dequantises(file, exact):
    assert (logits(file, dtype="float32") == exact).all()
    assert_allclose(logits(file, dtype="float32", backend="torch"), exact, atol=1e-4)


def test_pytorch_widens_and_says_so(file):
    with pytest.warns(umbel.UmbelWarning, match="widened to bfloat16.*Only the native back end"):
        assert umbel.load(file, backend="torch").info.dtype == "bfloat16"


def test_another_type_is_widened_alone_with_its_size(tmp_path):
    contents = mixed_llama(MIXED | {"token_embd": "q2_k"})
    size = 2 * 256 * len(contents.tensors["token_embd.weight"][0]) / 1e6
    with pytest.warns(umbel.UmbelWarning, match=rf"\(q2_k\) are widened .* take {size:.1f} MB"):
        ours = logits(contents.write(tmp_path / "a.gguf"))
    theirs = logits(dequantised(contents, tmp_path / "b.gguf"))
    assert abs(ours - theirs).max() < 0.05 * theirs.std()


def test_quantising_twice_is_honoured_with_a_warning(file):
    with pytest.warns(umbel.UmbelWarning, match="a second time"):
        assert umbel.load(file, dtype="int4").info.dtype == "int4"


def test_the_memory_that_it_needs_is_the_files(file, monkeypatch):
    tensors = mixed_llama().tensors.values()
    size = sum(np.asarray(each[0] if isinstance(each, tuple) else each).nbytes for each in tensors)
    monkeypatch.setattr(host, "swap_bytes", lambda: 0)
    monkeypatch.setattr(host, "memory_bytes", lambda: size)
    assert umbel.load(file, cache_memory="1MB").info.dtype == "q6_k"
    monkeypatch.setattr(host, "memory_bytes", lambda: size - 1)
    assert "in q6_k, and the memory here" in refusal(file)
