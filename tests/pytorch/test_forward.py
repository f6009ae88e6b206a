"""The forward pass on torch tensors, against transformers and the native back end."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.support import oracle, tiny
from tests.support.agreement import RAGGED, assert_agree, assert_same_completions
from tests.support.batches import Span, asking, batch_of, results_of
from tests.support.hub_models import IDS, assert_same, save
from tests.support.trained import Plain, write_run
from umbel.backends.pytorch import layout
from umbel.backends.pytorch.logits import TorchLogits
from umbel.backends.pytorch.network import Network
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.options import LoadOptions
from umbel.protocols import LogitsRequest

TORCH = {"backend": "torch", "device": "cpu"}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_against_transformers(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    assert_same(umbel.load(tmp_path, **TORCH), model)


def test_norms_after_the_residual_sum(tmp_path):
    model = Plain(tiny.VOCAB + 1, theta=10000.0, post=True)
    write_run(tmp_path, model, use_post_norm=True)
    model.assert_same(umbel.load(tmp_path, **TORCH))


@pytest.mark.parametrize(
    "name",
    ["llama, grouped and tied", "gpt_neo", "t5, gated", "gpt_oss", "gemma4", "qwen3_5_moe", "lfm2"],
)
def test_the_two_back_ends_give_the_same_tokens(tmp_path, name):
    save(CONFIGS[name], tmp_path)
    assert_agree(umbel.load(tmp_path, **TORCH), umbel.load(tmp_path, backend="native"))


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2, biases"])
def test_recurrent_states_are_saved_within_a_step(tmp_path, name):
    """Before guesses, and at pages that a later prompt starts from."""
    save(CONFIGS[name], tmp_path)
    lm, native = umbel.load(tmp_path, **TORCH), umbel.load(tmp_path, backend="native")
    options = {"n": 2, "max_tokens": 40, "logit_bias": {5: 30, 6: 30}, "temperature": 1, "seed": 0}
    for prompts in [IDS * 2, IDS[:9]], [IDS * 2, IDS]:
        results = lm.generate(prompts, speculate=5, **options)
        for ours, theirs in zip(results, native.generate(prompts, **options), strict=True):
            assert_same_completions(ours.completions, theirs.completions)
    assert results[0].cached_tokens == 128


def test_in_a_small_pool_and_in_many_small_stacks(llama_folder, shared_model, monkeypatch):
    monkeypatch.setattr(layout, "MAX_KEYS", 256)
    monkeypatch.setattr(layout, "TILE_ROWS", 7)
    lm = umbel.load(llama_folder, cache_memory=100_000, **TORCH)
    assert lm.info.cache_tokens == 128
    assert_agree(lm, shared_model, requests=["samples", "beams"])


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "t5, gated", "gemma2", "qwen3_5"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_as_close_to_32_as_they_are_in_transformers(tmp_path, name, dtype):
    exact = save(CONFIGS[name], tmp_path, getattr(torch, dtype))
    source = IDS if name.startswith("t5") else None
    ids, targets = [0, *IDS[:-1]], (np.arange(70), IDS)
    expected = oracle.logprobs(exact, ids, source)[targets]
    theirs = oracle.logprobs(oracle.load(tmp_path, dtype), ids, source)[targets]
    lm = umbel.load(tmp_path, **TORCH)
    ours = lm.score(source or [0], [IDS]).completions[0].logprobs
    assert lm.info.dtype == dtype
    assert 0 < np.abs(ours - expected).mean() < 1.5 * np.abs(theirs - expected).mean()


def test_t5_in_float16_with_activations_beyond_its_range(tmp_path):
    save(CONFIGS["t5, gated"], tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    louder = {n: t * (300 if "wi_" in n else 1) for n, t in tensors.items()}
    save_file(louder, tmp_path / "model.safetensors")
    half, full = (umbel.load(tmp_path, dtype=d, **TORCH) for d in ("float16", "float32"))
    ours, expected = (lm.score(IDS, [IDS[:9]]).completions[0].logprobs for lm in (half, full))
    assert_allclose(ours, expected, rtol=0, atol=0.1)


def test_branches_read_their_prompt_once():
    prompt = tuple(range(32))
    spans = tuple(Span((0,) * 520, 519, (*prompt, 40 + own)) for own in range(16))
    assert layout.plan(batch_of(spans, range(16))).decoder.shape.own == ((1, 16, 48),)


def test_copies_act_in_order():
    moves = layout.plan(batch_of([Span((0, 0), 1, (9,))], [], [(1, 2), (2, 3), (4, 1)])).moves
    assert (moves - layout.SPARE_PAGES).T.tolist() == [[1, 2], [1, 3], [4, 1]]


def test_what_a_page_held_before_cannot_leak(llama_folder, shared_model):
    lm = umbel.load(llama_folder, cache_memory="1MB", **TORCH)
    for cache in lm._thread.engine.runner.network.caches.values():
        cache[layout.SPARE_PAGES :] = torch.nan
    assert_agree(lm, shared_model, requests=["samples"])


def test_a_branch_that_is_cut_back_and_asked_about_several_positions(llama_folder, shared_model):
    def guess_wrongly(tree):
        branch = tree.plant([*IDS[:30], 5, 6, 7, 8])
        branch.ask([LogitsRequest(at) for at in range(29, 34)])
        yield
        first = branch.results
        branch.truncate(31)
        branch.extend([9, 9])
        branch.ask([LogitsRequest(at) for at in (31, 32)])
        yield
        return [(result.token, result.logprob) for result in first + branch.results]

    module = oracle.load(llama_folder)
    wrapped = umbel.from_torch(lambda ids: module(ids), llama_folder)
    expected = shared_model._thread.submit([guess_wrongly])[0].result()
    for lm in umbel.load(llama_folder, **TORCH), wrapped:
        assert_allclose(lm._thread.submit([guess_wrongly])[0].result(), expected, atol=1e-4)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves([args, kwargs, result]) if torch.is_tensor(t)]
        self.calls.append((function.__name__.partition(".")[0], tensors))
        return result


def network_for(folder, device, dtype="float32"):
    checkpoint = open_checkpoint(str(folder), LoadOptions())
    network = Network(checkpoint.architecture, checkpoint.weights, dtype, torch.device(device))
    network.allocate(256)
    return network


REQUESTS = [
    asking(1, prompt=[3], repetition_penalty=2.0, logit_bias={4: 1.0}, mask=b"\x7f" * 44),
    asking(2, temperature=1.0, min_p=0.1, top_logprobs=2),
    asking(3, temperature=1.0, top_k=5),
    asking(2**64 - 1, temperature=1.0, top_p=0.5),
    asking(candidates=4),
    asking(target=7, keep_row=True),
]


@pytest.mark.parametrize(
    "name", ["llama", "gpt_neo", "gemma3", "gpt_neox", "t5, gated", "gemma2", "gemma4"]
)
def test_no_tensor_is_on_the_wrong_device_and_nothing_waits_for_one(tmp_path, name):
    """The meta device has no values, so the first thing to ask for one raises."""
    save(CONFIGS[name], tmp_path)
    network = network_for(tmp_path, "meta", "bfloat16")
    source = Span(tuple(IDS), 0, tuple(range(9, 14))) if name.startswith("t5") else None
    spans = Span(tuple(IDS[:20]), 19, (0, 1), source), Span(tuple(IDS[:3]), 0, (2,), source)
    batch = batch_of(spans, range(4), [(5, 1)])
    with Watch() as watch:
        logits = network.run(layout.plan(batch))
        with pytest.raises(NotImplementedError, match="copy out of meta") as transfer:
            results_of(TorchLogits(logits), REQUESTS)
    assert (logits.shape, logits.dtype) == ((4, tiny.VOCAB), torch.float32)
    assert ".cpu()" in "".join(str(entry.statement) for entry in transfer.traceback)
    uploads = {"lift_fresh", "to", "_to_copy"}
    for operation, tensors in watch.calls:
        assert all(t.dtype != torch.float64 for t in tensors), operation  # MPS has none
        assert operation in uploads or all(t.is_meta or not t.ndim for t in tensors), operation


def test_a_step_takes_as_many_operations_for_any_number_of_rows(llama_folder):
    network, counts = network_for(llama_folder, "cpu"), []
    for rows in 2, 60:
        spans = tuple(Span((row, 1), 0, (row,)) for row in range(rows))
        batch = batch_of(spans, range(1, 2 * rows, 2))
        with Watch() as watch:
            logits = TorchLogits(network.run(layout.plan(batch)))
            results_of(logits, REQUESTS * rows, [*np.repeat(range(rows), len(REQUESTS))])
        counts.append(len(watch.calls))
    assert counts[0] == counts[1] > 100


def test_a_long_prompt_beside_short_ones(llama_folder, shared_model):
    prompts = [tiny.random_ids(300), *RAGGED]
    options = {"max_tokens": 3, "prompt_logprobs": True}
    results = (
        lm.generate(prompts, **options) for lm in (umbel.load(llama_folder, **TORCH), shared_model)
    )
    for ours, theirs in zip(*results, strict=True):
        assert_same_completions(ours.completions, theirs.completions)
        assert_allclose(ours.prompt_logprobs[1:], theirs.prompt_logprobs[1:], rtol=0, atol=1e-4)
