"""The kernels compile for real cards at the shapes of real models, with no card and no weights."""

from dataclasses import replace

import pytest
import torch

from tests.support.batches import Span, batch_of
from tests.support.no_card import SHARED_BYTES, variants_for
from umbel.backends.cuda.kernels.products import TILINGS
from umbel.backends.cuda.runner import CudaRunner
from umbel.backends.pytorch.network import Network
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention, PositionBias
from umbel.model.experts import Experts
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec, Rotary
from umbel.model.weights import Tensor

RMS, LAYER = NormSpec("rms", 1e-6), NormSpec("layer", 1e-5, bias=True)


def turned(width, heads, kv_heads, size, **options):
    return Attention(width, heads, kv_heads, size, rotary=Rotary((1.0,) * (size // 2)), **options)


def decoder(vocab, mixer, mlp, norm=RMS, wiring="pre"):
    stack = Stack(mixer.hidden_size, [Layer(mixer, mlp, norm, wiring)] * 2, norm)
    return Architecture("", vocab, 4096, stack, tied=True)


def t5():
    def stack(sees, **cross):
        bias = PositionBias(sees, tuple(range(32)) * 8 + (0,))
        mixer = Attention(768, 12, 12, 64, sees=sees, position_bias=bias)
        mlp = Dense(768, 2048, "gelu_tanh", gated=True, wide=True)
        return Stack(768, [Layer(mixer, mlp, RMS, **cross)], RMS)

    cross = Attention(768, 12, 12, 64, sees="source")
    return Architecture("", 32128, 512, stack("past", cross=cross), False, stack("all"))


def gemma(size, **options):
    mixer, mlp = turned(2304, 8, 4, size, **options), Dense(2304, 9216, "gelu_tanh", gated=True)
    return decoder(256000, mixer, mlp, wiring="sandwich")


BIASED = {"qkv_bias": True, "out_bias": True}
MODELS = {
    "Llama 8B": decoder(128256, turned(4096, 32, 8, 128), Dense(4096, 14336, "silu", gated=True)),
    "gpt-oss 20B": decoder(
        201088,
        turned(2880, 64, 8, 64, window=128, sinks=True, **BIASED),
        Experts(2880, 2880, 32, 4, "clamped_silu", bias=True),
    ),
    "Gemma 2 2B": gemma(256, window=4096, cap=50.0),
    "Gemma 4's widest heads": gemma(512, head_norm=RMS, value_norm=RMS),
    "SmolLM2 135M": decoder(49152, turned(576, 9, 3, 64), Dense(576, 1536, "silu", gated=True)),
    "Qwen3 30B": decoder(
        151936, turned(2048, 32, 4, 128, head_norm=RMS), Experts(2048, 768, 128, 8, "silu")
    ),
    "Phi-3": decoder(
        32064, turned(3072, 32, 32, 96, window=2047), Dense(3072, 8192, "silu", gated=True)
    ),
    "GPT-2": decoder(
        50257, Attention(768, 12, 12, 64, **BIASED), Dense(768, 3072, "gelu", bias=True), LAYER
    ),
    "Flan-T5 in float16": t5(),
}


def variants_of(name, capability, tilings):
    """All that the model can need, in the order that a step meets them."""
    model, dtype = MODELS[name], "float16" if "float16" in name else "bfloat16"
    model = replace(model, logit_cap=30.0)  # for one more kernel
    weights = {
        key: Tensor(p.shape, dtype, None, resident=lambda p=p: torch.empty(p.shape, device="meta"))
        for key, p in model.parameters.items()
    }
    network = Network(model, weights, dtype, torch.device("meta"))
    runner = CudaRunner(network, 9, 1, graphs=False, guesses=False)
    source = Span((0,), 0, (2,)) if model.encoder else None
    with variants_for(capability) as variants:
        for tiling in tilings:
            runner.tilings = [tiling]
            runner.run(batch_of([Span((0,) * 3, 0, (0,), source)], [2], [(0, 1)]))
        count = len(variants)  # no batch may need one that the check at load has not met
        runner.run(batch_of([Span((0,) * 17, 16, (0, 1), source)] * 48, range(16), [(0, 1)] * 16))
        runner.run(batch_of([Span((0,), 0, (0,), source)], [0], [(0, 1)]))
        assert len(variants) == count
    return variants


def assert_compile(variants, capability):
    for kernel in (variant.compile() for variant in variants):
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel.name
        assert kernel.spilled_bytes == 0, kernel.name
        assert kernel.uses_tensor_cores == (kernel.name in ("_product", "_attend")), kernel.name


@pytest.mark.parametrize(
    ("capability", "name", "tiling", "dense_tiling"),
    [(80, "Qwen3 30B", 1, 4), (89, "gpt-oss 20B", 2, 3), (90, "Qwen3 30B", 3, 0)],
)
def test_every_kernel(capability, name, tiling, dense_tiling):
    """One variant of each, and two products: the experts' gated one, and one with a residual. The
    cards share out the tilings. `make test-large` compiles every variant for each."""
    sparse = variants_of(name, capability, [TILINGS[tiling]])
    dense = variants_of("Llama 8B", capability, [TILINGS[dense_tiling]])
    chosen = {variant.name: variant for variant in reversed(sparse)}
    assert set(chosen) == {
        *("_product", "_norm", "_place", "_attend", "_merge", "_copy"),
        *("_route", "_group", "_mix", "_multiply"),
    }
    chosen["_product"] = sparse[sparse.index(chosen["_group"]) + 1]
    after_attention = dense[[variant.name for variant in dense].index("_merge") + 1]
    assert chosen["_product"].name == after_attention.name == "_product"
    assert_compile([*chosen.values(), after_attention], capability)


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_left_to_compile_after_a_few_rows(name):
    assert variants_of(name, 90, TILINGS[:1])


@pytest.mark.large
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("name", MODELS)
def test_every_tiling_of_every_kind_of_model(name, capability):
    assert_compile(variants_of(name, capability, TILINGS), capability)
