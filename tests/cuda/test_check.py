"""The check at load, and the option that overrules it."""

import subprocess
import sys

import pytest
import torch

import umbel
from tests.support import hub_models
from tests.support.gpus import CUDA
from tests.support.hub_models import IDS, save
from tests.support.recorded_graphs import RecordedGraph
from umbel.backends.cuda import check, planner
from umbel.backends.cuda.kernels import attention, products, rotary

pytestmark = pytest.mark.filterwarnings("error::umbel.UmbelWarning")
interpreted_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("one_layer")
    save(
        hub_models.llama_like(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1),
        path,
    )
    return path


def facts(lm):
    return lm.info.kernels, lm.info.bit_identical, lm.info.compiled


def spoil(monkeypatch, module, name, change):
    """`change` gets the right result and the keyword arguments."""
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **options: change(right(*a, **options), options))


def assert_falls_back(folder, on_triton, cause):
    with pytest.warns(umbel.UmbelWarning, match=f"Triton kernels are not used, since .*{cause}"):
        lm = umbel.load(folder, **on_triton)
    assert facts(lm) == ("portable", False, False)
    portable = umbel.load(folder, kernels="portable", **on_triton)
    assert lm.score([0], [IDS]).completions == portable.score([0], [IDS]).completions


def test_sound_kernels_pass_with_no_warning(folder, on_triton):
    with torch.autocast(on_triton["device"], torch.bfloat16):  # which the check must not heed
        assert facts(umbel.load(folder, compile=True, **on_triton)) == ("triton", True, True)


def test_a_product_that_is_a_little_wrong(folder, on_triton, monkeypatch):
    def without_a_column(y, _):
        y[:, -1].zero_()
        return y

    spoil(monkeypatch, products, "product", without_a_column)
    assert_falls_back(folder, on_triton, r"logits are [\d.]+% off")


def test_attention_that_loses_the_later_segments(folder, on_triton, monkeypatch):
    right = attention.attend

    def wrong(queries, cache, reading, *rest, **options):
        reaches = reading.reaches.clamp(max=planner.SEGMENT - 1)
        return right(queries, cache, reading._replace(reaches=reaches), *rest, **options)

    monkeypatch.setattr(attention, "attend", wrong)
    assert_falls_back(folder, on_triton, r"logits are [\d.]+% off")


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_keys_that_are_never_stored(folder, on_triton, monkeypatch):
    right = rotary.place
    monkeypatch.setattr(rotary, "place", lambda q, k, v, *rest: right(q, None, None, *rest))
    assert_falls_back(folder, on_triton, "not finite")


@interpreted_only
def test_a_replay_that_does_nothing(folder, on_triton, monkeypatch):
    monkeypatch.setattr(RecordedGraph, "replay", lambda _: None)
    assert_falls_back(folder, on_triton, "replayed")


def test_a_wrong_choice_of_tokens_which_the_option_overrules(folder, on_triton, monkeypatch):
    monkeypatch.setattr(check, "sampler_fault", lambda *_: "the draws are wrong")
    with pytest.warns(umbel.UmbelWarning, match="forces them, but the draws are wrong"):
        assert facts(umbel.load(folder, kernels="triton", **on_triton)) == ("triton", False, True)


def test_tiles_that_differ_in_their_bits_withdraw_the_promise(folder, on_triton, monkeypatch):
    tilings = (products.TILINGS[0]._replace(depth=32), *products.TILINGS)
    monkeypatch.setattr(products, "TILINGS", tilings)
    monkeypatch.setattr(check, "sampler_fault", lambda *_: None)
    spoil(
        monkeypatch,
        products,
        "product",
        lambda y, options: y * (1 + 2e-7) if options["tilings"] == tilings[:1] else y,
    )
    lm = umbel.load(folder, **on_triton)
    assert facts(lm) == ("triton", False, True)
    assert lm._thread.engine.runner.limits.free_rows == 1


@interpreted_only
def test_a_capture_that_fails_leaves_the_kernels(folder, on_triton, monkeypatch):
    monkeypatch.setattr(check, "sampler_fault", lambda *_: None)
    spoil(monkeypatch, attention, "attend", lambda y, _: y + 0 * y[0, 0].item())
    with pytest.warns(umbel.UmbelWarning, match="could not be captured .*during capture"):
        assert facts(umbel.load(folder, **on_triton)) == ("triton", True, False)
    assert not RecordedGraph.pools_in_capture
    assert not RecordedGraph.generator_in_capture


SPOIL = """
import torch
from umbel.backends.cuda.graphs import Graphs

graphs = Graphs(device := torch.device("cuda", 0), captures=True)
graphs.run(0, lambda: torch.ones(1, device=device).item())
assert not graphs.captures
torch.cuda.empty_cache()
torch.rand(1, device=device).item()
"""


@pytest.mark.parametrize("device", [CUDA], indirect=True)
def test_pytorch_still_works_after_a_spoilt_capture(device):
    subprocess.run([sys.executable, "-c", SPOIL], check=True)


@pytest.mark.parametrize("cause", ["ModuleNotFoundError.*triton", "no C compiler"])
def test_triton_is_missing_or_cannot_compile(folder, on_triton, monkeypatch, cause):
    def fail(*_, **__):
        raise RuntimeError("at 3:4") from OSError("no C compiler")

    monkeypatch.setattr(rotary, "place", fail)
    if "triton" in cause:
        monkeypatch.setitem(sys.modules, "triton", None)
        for name in "check", "runner", "ops", "kernels.attention":
            monkeypatch.delitem(sys.modules, f"umbel.backends.cuda.{name}")
        monkeypatch.delattr("umbel.backends.cuda.kernels.attention")
    assert_falls_back(folder, on_triton, cause)
    with pytest.raises(umbel.OptionError, match=f"kernels='triton' cannot apply.*{cause}"):
        umbel.load(folder, kernels="triton", **on_triton)


def test_float32_is_portable_with_no_warning(folder, on_triton):
    options = on_triton | {"dtype": "auto"}
    assert facts(umbel.load(folder, **options)) == ("portable", False, False)
    with pytest.raises(umbel.OptionError, match="this is float32"):
        umbel.load(folder, kernels="triton", **options)
