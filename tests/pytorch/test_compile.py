"""compile=True on the CPU. Only one test pays for generating code."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.support import oracle, tiny
from tests.support.agreement import RAGGED, assert_agree
from tests.support.hub_models import IDS, save
from umbel.backends.pytorch import compiled


@pytest.fixture
def compilations(monkeypatch):
    """Counts the graphs that reach the compiler, and runs them as they are."""
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    return counter


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thin")
    config = type(CONFIGS["llama"]).from_dict(CONFIGS["llama"].to_dict() | {"num_hidden_layers": 1})
    save(config, folder)
    return folder


def test_compiled_equals_eager(one_layer):
    lm = umbel.load(one_layer, compile=True)
    assert_agree(lm, umbel.load(one_layer, backend="torch"), [IDS], ["beams"], max_tokens=20)
    assert len(lm._thread.engine.runner.network.compiled.functions) == 1


def test_few_shapes_serve_many_steps_and_none_is_compiled_twice(one_layer, compilations):
    lm, eager = umbel.load(one_layer, compile=True), umbel.load(one_layer, backend="torch")
    for length in 20, 50, 240:
        for n in 1, 2, 3, 4:
            options = {"n": n, "temperature": 1, "seed": n, "max_tokens": 24, "speculate": 0}
            ids = tiny.random_ids(length, n)
            ours, theirs = (m.generate(ids, **options).completions for m in (lm, eager))
            assert [c.tokens for c in ours] == [c.tokens for c in theirs]
    shapes = lm._thread.engine.runner.network.compiled.functions
    assert compilations.frame_count == len(shapes) == 4  # 1 or 4 rows, and 256 or 512 keys


def test_guesses_are_compiled_too(one_layer, compilations):
    assert_agree(umbel.load(one_layer, compile=True), umbel.load(one_layer), [IDS], ["speculation"])
    assert 1 <= compilations.frame_count <= 3


def test_past_the_limit_steps_run_eagerly(tmp_path, compilations, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_SHAPES", 1)
    save(CONFIGS["t5"], tmp_path)
    lm = umbel.load(tmp_path, compile=True)
    assert_agree(lm, umbel.load(tmp_path), RAGGED, ["greedy", "samples"])
    assert compilations.frame_count == 1


def test_new_weights_are_not_compiled_again(one_layer, compilations):
    module = oracle.load(one_layer)
    lm = umbel.from_torch(module, one_layer, compile=True)
    for _ in range(2):
        ours = lm.generate(IDS, max_tokens=6, speculate=0).completions[0]
        assert oracle.all_tokens(ours) == oracle.greedy(module, IDS, 6)
        module.lm_head.weight = torch.nn.Parameter(-module.lm_head.weight)
    assert compilations.frame_count == 1


def test_a_compiler_that_fails(one_layer, monkeypatch):
    def broken(*_):
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(umbel.OptionError, match=r"No working C\+\+ compiler.*leave compile out"):
        umbel.load(one_layer, compile=True).generate(IDS)
