"""A tiny model of each kind of block, end to end on the kernels and in graphs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from transformers import GPT2Config

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.pytorch.test_forward import Watch, network_for
from tests.support import hub_models, oracle, seq2seq_models, tiny
from tests.support.batches import Span, batch_of
from tests.support.hub_models import IDS, save
from umbel.backends.cuda import check, planner, runner
from umbel.backends.cuda.check import check as real_check
from umbel.engine.engine import Engine

SLIDING, FULL = "sliding_attention", "full_attention"


def slim(name, *kinds, **changes):
    """The interpreter's time goes by the layer and by the KV head."""
    settings = {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}
    settings = CONFIGS[name].to_dict() | settings | {"num_key_value_heads": 1} | changes
    settings.pop("per_layer_config", None)  # it names layers by number
    return type(CONFIGS[name]).from_dict(settings)


KINDS = {
    "llama": hub_models.llama_like(num_hidden_layers=1, num_key_value_heads=2, head_dim=18),
    # Layer norms, biases and learned positions.
    "gpt2": GPT2Config(vocab_size=tiny.VOCAB, n_embd=35, n_head=1, n_layer=1, n_positions=99),
    "gemma2": slim("gemma2", SLIDING),  # caps, a window, and norms on both sides
    # Norms on heads, shared keys, and inputs to layers.
    "gemma4": slim("gemma4", FULL, FULL, num_kv_shared_layers=1, global_head_dim=24),
    "gpt_oss": slim(
        "gpt_oss", SLIDING, num_local_experts=3, num_experts_per_tok=2
    ),  # experts and sinks
    # The delta rule, gated attention and a shared expert.
    "qwen3_5_moe": slim(
        "qwen3_5_moe", "linear_attention", FULL, num_experts=3, num_experts_per_tok=2
    ),
    "lfm2": slim("lfm2", "conv", FULL),
    # An encoder, position bias and wide values.
    "t5": hub_models.t5(feed_forward_proj="gated-gelu", num_layers=1, num_heads=1),
}
ALL = CONFIGS | {"bart": seq2seq_models.bart()}
MODELS = [
    *(
        pytest.param(config, "bfloat16" if name == "llama" else "float16", id=name)
        for name, config in KINDS.items()
    ),
    *(
        pytest.param(config, "float16", id=f"whole {name}", marks=pytest.mark.large)
        for name, config in ALL.items()
    ),
]


@pytest.fixture(autouse=True)
def unchecked(device, monkeypatch):
    """On a card, each of these models also passes the check at load."""
    monkeypatch.setattr(planner, "SEGMENT", 64)
    if device.type == "cpu":
        monkeypatch.setattr(
            check, "check", lambda n: check.Verdict(None, not n.model.states, not n.model.states)
        )


def runner_of(lm):
    return lm._thread.engine.runner


@pytest.mark.parametrize(("config", "dtype"), MODELS)
def test_as_close_to_float32_as_transformers_and_the_same_in_any_batch(
    tmp_path, on_triton, config, dtype
):
    prompt = IDS[: 66 if config.model_type == "llama" else 18]  # past a segment, or only a page
    exact = save(config, tmp_path, getattr(torch, dtype))
    lm = umbel.load(tmp_path, **(settings := on_triton | {"dtype": dtype}))
    assert lm.info.kernels == "triton"
    options = {"n": 2, "max_tokens": 3, "temperature": 9.0, "seed": 1, "ignore_eos": True}
    drawn = lm.generate(prompt, speculate=0, **options).completions[1]
    # The same tokens again, as a part of one long step on an empty cache.
    lm, graphs, tokens = (
        umbel.load(tmp_path, **settings),
        runner_of(lm).graphs,
        drawn.tokens + IDS[:12],
    )
    ours = lm.score(prompt, [tokens]).completions[0]
    if lm.info.recurrent_layers:
        assert_allclose(ours.logprobs[:3], drawn.logprobs, rtol=0, atol=0.02)
    else:
        assert ours.logprobs[:3] == drawn.logprobs
        assert 2 in graphs.by_key

    start, source = ([0], prompt) if lm.info.encoder_layers else (prompt, None)
    ids, targets = start + tokens[:-1], (np.arange(-len(tokens), 0), tokens)
    expected = oracle.logprobs(exact, ids, source)[targets]
    theirs = oracle.logprobs(oracle.load(tmp_path, dtype), ids, source)[targets]
    assert 0 < np.abs(ours.logprobs - expected).mean() < 1.5 * np.abs(theirs - expected).mean()


@pytest.mark.large
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_check_at_load_passes_each_kind(tmp_path, on_triton, monkeypatch, name):
    monkeypatch.setattr(check, "sampler_fault", lambda *_: None)
    save(KINDS[name], tmp_path)
    network = network_for(tmp_path, "cpu", "float16")
    is_fixed = not network.model.states
    assert real_check(network) == (None, is_fixed, is_fixed)


def test_t5_in_float16_with_activations_beyond_its_range(tmp_path, on_triton):
    save(KINDS["t5"], tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    louder = {n: t * (300 if "wi_" in n else 1) for n, t in tensors.items()}
    save_file(louder, tmp_path / "model.safetensors")
    half, full = umbel.load(tmp_path, **on_triton), umbel.load(tmp_path)
    ours, expected = (lm.score(IDS[:9], [IDS[:9]]).completions[0].logprobs for lm in (half, full))
    assert_allclose(ours, expected, rtol=0, atol=0.1)


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.float32), ("gpt2", torch.float16)])
def test_a_live_modules_new_weights_are_used(tmp_path, on_triton, device, name, dtype):
    """The one's are converted and not fused, and the other's are transposed."""
    module = save(KINDS[name], tmp_path).to(device, dtype)
    lm = umbel.from_torch(module, tmp_path, **on_triton)
    before = lm.score([0], [IDS[:4]]).completions[0].logprobs
    for weight in module.parameters():
        weight.data.mul_(0.7)
    after = lm.score([0], [IDS[:4]]).completions[0].logprobs
    expected = oracle.logprobs(module.to("cpu", torch.float32), [0, *IDS[:3]])[range(4), IDS[:4]]
    assert_allclose(after, expected, rtol=0, atol=0.02)
    assert np.abs(before - expected).max() > 0.1


def test_an_adapter_moves_the_model_to_the_portable_operations(llama_folder, on_triton, tmp_path):
    adapter, options = tiny.write_lora(tmp_path), {"max_tokens": 3, "ignore_eos": True}
    with umbel.load(llama_folder, **on_triton) as lm:
        runner_of(lm).pools[0][:, 1:] = torch.nan  # as memory that nothing has written may be
        branch = lm.prefill(IDS[:5])
        assert (lm.info.kernels, lm.info.bit_identical) == ("triton", True)
        with pytest.warns(umbel.UmbelWarning, match="portable operations"):
            lm.load_adapter(adapter, "a")
        assert (lm.info.kernels, lm.info.bit_identical, lm.info.compiled) == ("portable", 0, 0)
        ours = lm.generate([branch, IDS[:5]], per_prompt=[{}, {"adapter": "a"}], **options)
    for result, merged in zip(ours, (None, adapter), strict=True):
        (made,) = result.completions
        with umbel.load(llama_folder, adapter=merged, backend="native") as lm:
            expected = lm.score(IDS[:5], [made.tokens]).completions[0].logprobs
        assert_allclose(made.logprobs, expected, rtol=0, atol=0.03)
    with pytest.raises(umbel.OptionError, match="kernels='triton' rules out"):
        umbel.load(llama_folder, kernels="triton", lora={"a": adapter}, **on_triton)


def test_graphs_go_when_a_plan_outgrows_their_buffer(tmp_path, on_triton, monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_NUMBERS", 100)
    save(KINDS["gpt2"], tmp_path)
    ours = runner_of(lm := umbel.load(tmp_path, **on_triton))
    logits = [
        ours.run(batch_of([Span((token,), 0, tuple(range(pages)))], [0])).rows.clone()
        for token, pages in ((5, 1), (6, 1), (5, 90))
    ]
    assert torch.equal(logits[0], logits[2])
    assert not torch.equal(logits[0], logits[1])
    lm.close()


@pytest.mark.parametrize(
    ("kind", "launches_a_layer"),
    [
        *((kind, 9) for kind in ("llama", "qwen3", "granite", "gemma2", "gemma3_text", "phi3")),
        ("olmo2", 11),
        ("mixtral", 13),
    ],
)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_launches_of_a_decode_step(tmp_path, on_triton, monkeypatch, kind, launches_a_layer):
    from triton.runtime.jit import JITFunction

    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    counts, batch = [], batch_of([Span((0, 1), 1, (0,))], [0])
    for layers in 1, 2:
        save(
            hub_models.llama_like(kind, num_hidden_layers=layers, head_dim=8),
            tmp_path / str(layers),
        )
        with umbel.load(tmp_path / str(layers), **on_triton) as lm:
            runner_of(lm).run(batch)
            counts.append(len(runner_of(lm).graphs.by_key[1].launches))
    assert counts[1] - counts[0] == launches_a_layer


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1.0, "top_p": 0.9, "top_logprobs": 1, "repetition_penalty": 1.2},
        {"width": 2, "min_tokens": 5},
    ],
)
def test_a_decode_step_is_one_copy_in_and_one_copy_out(
    llama_folder, on_triton, monkeypatch, options
):
    """The meta device has no values, so any other way to ask for one would raise."""
    from triton.runtime.jit import JITFunction

    lm, network = (
        umbel.load(llama_folder, **on_triton),
        network_for(llama_folder, "meta", "float16"),
    )
    on_meta = runner.CudaRunner(network, 999, 1, graphs=False, guesses=False)
    lm._thread.between_steps(lambda engine: engine.swap_runner(lambda: on_meta)).result()
    steps, run = [], Engine._run

    def watched(engine, plan):
        steps.append([])
        with Watch() as watch:
            run(engine, plan)
        steps[-1][:0] = ("in" for _, given in watch.calls if len({t.device for t in given}) > 1)

    def fetched(tensor):
        steps[-1].append("out")
        return torch.ones(tensor.shape)

    monkeypatch.setattr(Engine, "_run", watched)
    monkeypatch.setattr(torch.Tensor, "cpu", fetched)
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    lm.generate([IDS[:5], IDS[5:20]], max_tokens=5, ignore_eos=True, speculate=0, **options)
    # The prompts' step also sends the requests' parameters.
    assert steps == [["in", "in", "out"], *[["in", "out"]] * 4]
