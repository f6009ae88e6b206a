"""from_torch, on each kind of module."""

import copy
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.support import oracle, tiny, trained
from tests.support.agreement import RAGGED, assert_agree
from tests.support.hub_models import IDS, assert_same, llama_like, randomise

CACHED, UNCACHED = "the module", "the module, with no cache"


@pytest.fixture
def live(llama_folder):
    return lambda module, **options: umbel.from_torch(module, llama_folder, **options)


def hub_model(config):
    return randomise(oracle.auto_class(config).from_config(copy.deepcopy(config))).eval()


def bare(module):
    """A function, so that Umbel can only call it."""
    return lambda ids: module(ids, use_cache=False).logits


class WithTimestep(nn.Module):
    """Takes positions from its cache's length, and reads only a later step's last token."""

    def __init__(self, mask_has_past=True):
        super().__init__()
        self.tokens, self.places = nn.Embedding(tiny.VOCAB, 24), nn.Embedding(99, 24)
        self.mixers = nn.ModuleList(nn.Linear(24, 72) for _ in range(2))
        self.dropout, self.out = nn.Dropout(0.5), nn.Linear(24, tiny.VOCAB)
        self.mask_has_past, self.calls = mask_has_past, []
        randomise(self)

    def forward(self, input_ids, attention_mask, past_caches=None, use_cache=False, timestep=0):
        assert (timestep == 0) == (past_caches is None)
        self.calls.append((timestep, tuple(input_ids.shape)))
        ids = input_ids[:, -1:] if timestep else input_ids
        past = past_caches[0][0].shape[2] if timestep else 0
        assert attention_mask.shape[1] == past * self.mask_has_past + ids.shape[1]
        x, caches = self.dropout(self.tokens(ids) + self.places.weight[past:][: ids.shape[1]]), []
        for layer, mixer in enumerate(self.mixers):
            q, *pair = mixer(x).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
            if timestep:
                pair = [torch.cat(both, 2) for both in zip(past_caches[layer], pair, strict=True)]
            caches.append(tuple(pair))
            mixed = functional.scaled_dot_product_attention(q, *pair, is_causal=not timestep)
            x = x + mixed.transpose(1, 2).flatten(2)
        return self.out(x), caches


class Script(nn.Module):
    """`trained.Plain` under a training script's names. It returns as nanoGPT does."""

    def __init__(self, plain, names, **attributes):
        super().__init__()
        self.plain, self.config = plain, SimpleNamespace(**attributes)
        for name, tensor in plain.state(names).items():
            *path, leaf = name.split(".")
            owner = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, nn.Module())
                owner = owner._modules[part]
            owner.register_parameter(leaf, nn.Parameter(tensor))

    def forward(self, idx, targets=None):
        return torch.tensor(np.array([self.plain.logprobs(row)[-1:] for row in idx])), None


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "gpt_neo", "gpt_neox", "phi3", "t5"])
def test_a_known_family_runs_on_the_fast_path(live, name, backend):
    module = hub_model(CONFIGS[name])
    lm = live(module, backend=backend)
    assert (lm.info.backend, lm.info.parameters) == (backend, module.num_parameters())
    assert_same(lm, module)


def test_the_pytorch_back_end_shares_the_modules_memory(live):
    module = hub_model(CONFIGS["llama"])
    held = live(module, backend="torch")._thread.engine.runner.network.weights.tensors
    assert {t.data_ptr() for t in held.values()} >= {p.data_ptr() for p in module.parameters()}


NANOGPT = trained.weights(
    "transformer.h.{}.",
    **dict.fromkeys("qkv", "attn.c_attn"),
    **{"o": "attn.c_proj", "n1": "ln_1", "n2": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    **{"embed": "transformer.wte", "place": "transformer.wpe", "final": "transformer.ln_f"},
    head="lm_head",
)
LLAMA2C = trained.weights(
    "layers.{}.",
    **{role: f"attention.w{role}" for role in "qkvo"},
    **{role: f"feed_forward.w{n}" for n, role in enumerate(["gate", "down", "up"], 1)},
    **{"n1": "attention_norm", "n2": "ffn_norm", "embed": "tok_embeddings", "final": "norm"},
    head="output",
)
LIGHTGPT = trained.weights(
    "body.{}.",
    **{"o": "attention.out_proj", "n1": "norm1", "n2": "norm2", "final": "output_norm"},
    **{"up": "mlp.layers.0", "down": "mlp.layers.2", "embed": "token_embeddings"},
    head="output_layer",
) | dict.fromkeys("qkv", "body.{}.attention.in_proj_weight")
SCRIPTS = {
    "nanogpt": (
        NANOGPT,
        {"norm": "layer", "learned": True, "bias": True, "gated": False, "inner": 96},
        {"n_head": 3},
    ),
    "llama2.c": (LLAMA2C, {"theta": 1e4, "kv_heads": 1}, {"n_heads": 3, "n_kv_heads": 1}),
    "lightgpt": (LIGHTGPT, {"gated": False, "inner": 48, "eps": 1.1920929e-7}, {"num_heads": 3}),
    "cs336": (trained.CS336, {"theta": 500.0}, {"num_heads": 3, "rope_theta": 500.0}),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_training_scripts_module_runs_on_the_fast_path(live, name):
    names, switches, attributes = SCRIPTS[name]
    activation = {"activation": functional.gelu} if name == "nanogpt" else {}
    plain = trained.Plain(tiny.VOCAB, tied=True, **switches, **activation)
    lm = live(Script(plain, names, max_seq_len=40, **attributes), backend="torch")
    assert (lm.info.family, lm.info.backend) == (name, "torch")
    plain.assert_same(lm, lm.context_length)


def test_known_names_with_other_arithmetic_run_as_they_are(live):
    plain = trained.Plain(tiny.VOCAB, theta=1e4, activation=functional.gelu)
    with pytest.warns(umbel.UmbelWarning, match="logits differ"):
        lm = live(Script(plain, trained.CS336, num_heads=3, context_length=40))
    assert lm.info.backend == UNCACHED
    plain.assert_same(lm)
    expected = plain.logprobs(IDS[:9])[np.arange(2, 8), IDS[3:9]]
    assert_allclose(lm.score(IDS[:3], [IDS[3:9]]).completions[0].logprobs, expected, atol=1e-4)


def test_a_difference_that_only_training_brings_out(live):
    module = hub_model(CONFIGS["llama"])
    module.model.norm.register_buffer("shift", torch.zeros(36))
    module.model.norm.register_forward_hook(lambda norm, _, output: output + norm.shift)
    lm = live(module)
    assert lm.info.backend == "native"
    module.model.norm.shift.normal_()
    with pytest.warns(umbel.UmbelWarning, match="logits differ"):
        assert_same(lm, module)
    assert lm.info.backend == CACHED


OTHERS = {
    "opt": transformers.OPTConfig(
        vocab_size=tiny.VOCAB,
        hidden_size=24,
        ffn_dim=30,
        num_hidden_layers=2,
        num_attention_heads=3,
    ),
    "bloom": transformers.BloomConfig(vocab_size=tiny.VOCAB, hidden_size=24, n_head=3),
    "starcoder2": llama_like("starcoder2", head_dim=8, sliding_window=9, num_hidden_layers=2),
    "mamba": transformers.MambaConfig(vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=1),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_family_runs_through_its_own_cache(live, name):
    module = hub_model(OTHERS[name])
    lm, reference = live(module), live(bare(module))
    adapters = reference._preparer.adapters
    adapters._base = replace(adapters._base, eos_token_ids=tuple(lm.eos_token_ids))
    # In an older transformers Mamba has a cache of its own kind, which cannot be reordered.
    own_kind = name == "mamba" and hasattr(transformers, "MambaCache")
    assert (lm.info.backend, reference.info.backend) == (UNCACHED if own_kind else CACHED, UNCACHED)
    assert_same(lm, module)
    assert_agree(lm, reference, RAGGED[:4], ["samples", "beams", "speculation"], max_tokens=8)
    scores = (m.score(IDS, [[5], [6, 7, 8], IDS[:9]]).completions for m in (lm, reference))
    assert_allclose(*([c.score for c in each] for each in scores), atol=1e-3)


def test_a_ragged_batch_shares_its_calls_and_feeds_each_token_once(live):
    module, shapes = hub_model(OTHERS["opt"]), []
    lm = live(module)
    module.register_forward_pre_hook(
        lambda _, a, k: shapes.append(k["input_ids"].shape), with_kwargs=True
    )
    lm.generate(RAGGED[:4], n=3, max_tokens=4, ignore_eos=True, speculate=0)
    assert shapes == [(4, 40), (12, 1), (12, 1), (12, 1)]


def test_another_family_with_an_encoder(live):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 20}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.MBartConfig(vocab_size=tiny.VOCAB, d_model=16, **sizes)
    config.decoder_start_token_id, config.forced_eos_token_id = 0, None
    module = hub_model(config)
    lm = live(module)
    assert lm.info.backend == CACHED
    assert_same(lm, module)
    oracle.assert_same_beams(lm, module, IDS, width=4, n=3, max_tokens=6, ends=[1, 2])


@pytest.mark.parametrize("mask_has_past", [True, False])
def test_a_module_with_a_timestep(live, mask_has_past):
    module = WithTimestep(mask_has_past)
    frozen = copy.deepcopy(module).eval()
    lm, reference = live(module), live(lambda ids: frozen(ids, torch.ones_like(ids)))
    assert lm.info.backend == CACHED
    assert_agree(lm, reference)
    module.calls.clear()
    lm.generate([IDS, IDS[:5], IDS[5:10]], n=2, max_tokens=3, ignore_eos=True, speculate=0)
    later = [(step, (rows, 1)) for step in (1, 2) for rows in (2, 4)]
    assert sorted(module.calls) == [(0, (1, 70)), (0, (2, 5)), *later]


def test_a_function_gives_the_tokens_of_the_model_behind_it(live, llama_folder, shared_model):
    assert_agree(live(bare(oracle.load(llama_folder))), shared_model, RAGGED[:4], max_tokens=6)


KINDS = {
    "native": lambda: (hub_model(llama_like(attention_dropout=0.5)), {}),
    "torch": lambda: (hub_model(CONFIGS["gpt2"]), {"backend": "torch"}),
    "own cache": lambda: (hub_model(OTHERS["opt"]), {}),
}


def assert_current(lm, module):
    assert_same(lm, copy.deepcopy(module).eval())


@pytest.mark.parametrize("kind", KINDS)
def test_each_call_sees_the_current_weights_and_leaves_the_module_as_it_was(live, kind):
    module, options = KINDS[kind]()
    module.train()
    module.get_input_embeddings().eval()
    modes, ids = [part.training for part in module.modules()], torch.tensor([IDS])
    lm, optimiser = (
        live(module, **options),
        torch.optim.AdamW(module.parameters(), 0.05, fused=True),
    )
    branch = lm.prefill(IDS[:-2])
    for _ in range(2):
        lm.generate(IDS, max_tokens=2)
        module(ids, labels=ids).loss.backward()
        optimiser.step()
        before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
        assert lm.generate(IDS, max_tokens=2).cached_tokens == 0
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_current(lm, module)
        assert [part.training for part in module.modules()] == modes
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    expected = oracle.logprobs(copy.deepcopy(module).eval(), IDS)[[-3, -2], IDS[-2:]]
    assert_allclose(lm.advance([branch], [IDS[-2:]])[0], expected, atol=1e-4)
    module.get_input_embeddings().weight.data[IDS[3], 5] += 3  # which no version counter sees
    assert_current(lm, module)


def test_the_prefix_cache_lasts_until_a_change_or_a_refresh(live):
    lm = live(hub_model(CONFIGS["llama"]))
    hits = [lm.generate(IDS, max_tokens=1).cached_tokens for _ in range(2)]
    lm.refresh()
    assert [*hits, lm.generate(IDS, max_tokens=1).cached_tokens] == [0, 64, 0]
    assert sum(lm._thread.engine.pool.counts) == lm._thread.engine.pool.total


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "lora", "backend", "runs_on"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}, "auto", "native"),
        ("gpt2", {"fan_in_fan_out": True, "modules_to_save": ["ln_f"]}, "torch", "torch"),
        ("gpt2", {"target_modules": ["wte"]}, "torch", "torch"),
        ("llama", {"use_dora": True}, "auto", CACHED),
    ],
)
def test_peft(live, name, lora, backend, runs_on):
    module = peft.get_peft_model(hub_model(CONFIGS[name]), peft.LoraConfig(**lora)).eval()
    lm, ids = live(module, backend=backend), torch.tensor([IDS])
    optimiser = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], 0.02)
    untrained = lm.perplexity(IDS)
    module(ids, labels=ids).loss.backward()
    optimiser.step()
    assert lm.perplexity(IDS) != pytest.approx(untrained, rel=0.01)
    assert_same(lm, module)
    with module.disable_adapter():
        assert lm.perplexity(IDS) == pytest.approx(untrained, rel=1e-4)
    module.merge_adapter()
    assert_same(lm, module)
    assert lm.info.backend == runs_on


def test_wrappers_parametrisations_and_autocast(live):
    module = hub_model(CONFIGS["llama"])
    layer = nn.utils.parametrizations.weight_norm(module.model.layers[0].mlp.up_proj)
    with torch.autocast("cpu"):
        lm = live(torch.compile(nn.DataParallel(module), backend="eager"))
    layer.parametrizations.weight.original0.data *= 3
    assert_same(lm, module)
    assert lm.info.backend == "native"


def test_a_hook_that_is_added_later_is_seen(live):
    module = hub_model(CONFIGS["llama"])
    lm = live(module)
    watching = module.model.norm.register_forward_hook(lambda *_: None)
    assert_same(lm, module)
    assert lm.info.backend == "native"
    watching.remove()
    steering = module.model.norm.register_forward_hook(lambda _, __, output: output + 1)
    with pytest.warns(umbel.UmbelWarning, match="logits differ"):
        assert_same(lm, module)
    steering.remove()
    assert_same(lm, module)


def test_a_stream_that_is_left_early_gives_the_module_back_in_train_mode(live):
    module, entered, left = WithTimestep(), threading.Event(), threading.Event()

    def linger(*_):
        if module.calls[-1][0] == 1:
            entered.set()
            left.wait(0.5)

    lm = live(module)
    module.out.register_forward_hook(linger)
    with lm.stream(IDS[:3], max_tokens=9, ignore_eos=True, speculate=0):
        assert entered.wait(60)
    modes = {part.training for part in module.modules()}
    left.set()
    assert modes == {True}


class Recurrent(nn.Module):
    """It has 16 positions, and no attribute that says so."""

    def __init__(self, batch_first=True, last_only=False):
        super().__init__()
        self.tokens, self.places = nn.Embedding(tiny.VOCAB, 12), nn.Embedding(16, 12)
        self.lstm, self.out = nn.LSTM(12, 12, batch_first=batch_first), nn.Linear(12, tiny.VOCAB)
        self.axis, self.wanted = int(batch_first), -1 if last_only else slice(None)

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[self.axis])).unsqueeze(1 - self.axis)
        return self.out(self.lstm(self.tokens(ids) + places)[0])[:, self.wanted]


def test_a_context_that_the_module_does_not_state(live):
    module, options = randomise(Recurrent()), {"max_tokens": 12, "ignore_eos": True}
    lm = live(module)
    with pytest.raises(umbel.OptionError, match=r"on 17 tokens, .* 16 \(Index.*context_length="):
        lm.generate(IDS[:10], speculate=0, **options)
    with pytest.raises(umbel.OptionError, match=r"on 70 tokens.*context_length="):
        lm.generate(IDS)
    lm, expected = live(module, context_length=16), IDS[:10]
    for _ in range(12):
        expected.append(module(torch.tensor([expected[-16:]]))[0, -1].argmax().item())
    assert lm.context_length == 16
    assert lm.generate(IDS[:10], **options).completions[0].tokens == expected[10:]
    with pytest.raises(umbel.OptionError, match="above the model's context, 16"):
        lm.generate(IDS, context_length=17)


@pytest.mark.parametrize("config", [CONFIGS["gpt2"], OTHERS["opt"]])
def test_a_context_that_is_given_can_only_shorten_a_stated_one(live, config):
    module = hub_model(config)
    lm = live(module, context_length=16)
    lm.refresh()
    assert len(lm.generate(IDS[:10], ignore_eos=True).completions[0].tokens) == 6
    with pytest.raises(umbel.OptionError, match=f"own context, {config.max_position_embeddings}"):
        live(module, context_length=5000)


def test_a_time_major_module_is_refused_and_the_advice_works(live):
    module = Recurrent(batch_first=False)
    for wrong in module, Recurrent(batch_first=False, last_only=True), Recurrent(False).bfloat16():
        with pytest.raises(umbel.OptionError, match=r"\[time, batch\].*transposes"):
            live(wrong)
    lm = live(lambda ids: module(ids.T).transpose(0, 1))
    expected = module(torch.tensor(IDS[:9])[:, None])[-1, 0].detach()
    assert_allclose(lm.prefill([IDS[:9], IDS[9:18]])[0].logits, expected, atol=1e-5)


def test_a_function_with_dropout_is_not_taken_for_time_major(live):
    module = Recurrent()
    assert live(lambda ids: functional.dropout(module(ids), 0.3)).info.backend == UNCACHED


class NeedsMore(nn.Module):
    def forward(self, ids, lengths):
        raise AssertionError


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (NeedsMore(), {}, r"NeedsMore\(ids, lengths\).*past_caches"),
        (lambda ids: ids, {}, r"int64 of shape \(3, 2\)"),
        (lambda ids: "logits", {}, "Cannot get logits"),
        (transformers.AutoModel.from_config(CONFIGS["llama"]), {}, "language-model head"),
        ("gpt2", {}, "umbel.load"),
        (WithTimestep(), {"tensor_parallel": 2}, "tensor_parallel"),
        (WithTimestep(), {"context_length": 0}, "context_length=0"),
        (WithTimestep(), {"adapter": "x"}, "adapter"),
        (WithTimestep(), {"compile": True}, "compile=True.*own forward"),
        (WithTimestep(), {"kernels": "portable"}, "kernels='portable'.*own forward"),
        (WithTimestep(), {"cache_memory": "1GB"}, "cache_memory"),
        (WithTimestep(), {"backend": "native"}, "backend"),
        (WithTimestep(), {"dtype": "bfloat16"}, "dtype='bfloat16'.*float32"),
        (WithTimestep(), {"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_refusals(live, module, options, words):
    with pytest.raises(umbel.OptionError, match=words):
        live(module, **options)


def test_a_module_whose_shape_changes(live):
    module = hub_model(CONFIGS["llama"])
    lm = live(module)
    module.resize_token_embeddings(tiny.VOCAB + 9, mean_resizing=False)
    with pytest.raises(umbel.CheckpointError, match="Call from_torch again"):
        lm.generate(IDS)


def test_training_that_diverges_and_is_rolled_back(live):
    module = hub_model(CONFIGS["llama"])
    lm, saved = live(module), copy.deepcopy(module.state_dict())
    module.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(umbel.CheckpointError, match="not finite"):
        lm.generate(IDS)
    module.load_state_dict(saved)
    assert_same(lm, module)
    assert lm.info.backend == "native"
