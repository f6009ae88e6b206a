"""Models that no family builds yet, put together from blocks and held to transformers' layers."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from tests.support import tiny
from tests.support.batches import Span, batch_of
from tests.support.hub_models import IDS, llama_like, randomise
from umbel.backends.native.runner import NativeRunner
from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.checkpoints.families.llama import Llama
from umbel.checkpoints.families.rope import plain_rotary
from umbel.live.weights import LiveTensor
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import KVSpec, NormSpec


@pytest.fixture(params=["native", "torch"])
def logits_of(request):
    def logits_of(model, tensors, source=None):
        """In two steps, with the pages copied between them."""
        weights = {name: LiveTensor.of(tensors(name)) for name in model.parameters}
        assert {n: w.shape for n, w in weights.items()} == {
            n: p.shape for n, p in model.parameters.items()
        }
        if request.param == "native":
            runner = NativeRunner(model, weights, "float32", 2, None)
        else:
            runner = TorchRunner(Network(model, weights, "float32", torch.device("cpu")), 15, 1)
        source = source and Span(tuple(source), 0, (10, 11, 12))
        runner.run(batch_of([Span(tuple(IDS[:41]), 0, (0, 1, 2), source)], [40]))
        second = Span(tuple(IDS), 41, (5, 6, 7, 8, 9), source)
        rows = runner.run(batch_of([second], range(29), [(0, 5), (1, 6), (2, 7)])).rows
        return np.asarray(rows)[:29, : tiny.VOCAB]

    return logits_of


def test_each_layer_has_its_own_sizes(logits_of):
    sizes = [
        (6, 2, 10, 51),
        (3, 3, 18, 20),
        (4, 1, 10, 7),
    ]  # heads, KV heads, their size, the MLP's
    names = "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"
    configs = [llama_like(**dict(zip(names, each, strict=True))) for each in sizes]
    parts = [randomise(transformers.LlamaForCausalLM(config)).eval() for config in configs]
    with torch.no_grad():
        x, positions = parts[0].model.embed_tokens(torch.tensor([IDS])), torch.arange(70)[None]
        for index, part in enumerate(parts):
            turns = part.model.rotary_emb(x, positions)
            x = part.model.layers[index](x, position_embeddings=turns)
        expected = parts[0].lm_head(parts[0].model.norm(x))[0, 41:]

    norm = NormSpec("rms", 1e-6)
    layers = [
        Layer(
            Attention(36, heads, kv_heads, size, rotary=plain_rotary(10000, size)),
            Dense(36, inner, "silu", gated=True),
            norm,
        )
        for heads, kv_heads, size, inner in sizes
    ]
    model = Architecture("mixed", tiny.VOCAB, 99, Stack(36, layers, norm), tied=False)
    assert model.caches == [KVSpec(0, 2, 10), KVSpec(1, 3, 18), KVSpec(2, 1, 10)]

    def tensors(name):
        state = parts[int(name[0]) if name[0].isdigit() else 0].state_dict()
        place = Llama(model_type="llama").place_of(name).name
        return state.get(place, state.get(f"model.{place}"))

    assert_allclose(logits_of(model, tensors), expected, rtol=0, atol=1e-4)


def test_each_stack_has_its_own_sizes_positions_and_norms(logits_of):
    sizes = {"encoder_attention_heads": 2, "encoder_ffn_dim": 9, "encoder_layers": 3}
    sizes |= {"decoder_attention_heads": 3, "decoder_ffn_dim": 51, "decoder_layers": 2}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "vocab_size": tiny.VOCAB}
    config = transformers.MarianConfig(d_model=36, scale_embedding=True, **sizes, **ids)
    theirs, source = randomise(transformers.MarianMTModel(config)).eval(), tiny.random_ids(40, 1)
    with torch.no_grad():
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([IDS])}
        expected = theirs(**inputs).logits[0, 41:]

    def stack(count, heads, inner, sees):
        def attention(sees):
            return Attention(36, heads, heads, 36 // heads, sees=sees, qkv_bias=True, out_bias=True)

        mlp, norm = Dense(36, inner, "gelu", bias=True), NormSpec("layer", 1e-5, bias=True)
        cross = attention("source") if sees == "past" else None
        layers = [Layer(attention(sees), mlp, norm, "post", cross)] * count
        return Stack(36, layers, None, learned_positions=1024, embedding_scale=6.0)

    decoder, encoder = stack(2, 3, 51, "past"), stack(3, 2, 9, "all")
    model = Architecture("marian", tiny.VOCAB, 1024, decoder, True, encoder)
    places = {"mlp_norm": "final_layer_norm", "up": "fc1", "down": "fc2"}
    for prefix, part in ("", "self_attn"), ("cross_", "encoder_attn"):
        roles = {"query": "q", "key": "k", "value": "v", "attention_out": "out"}
        places |= {prefix + role: f"{part}.{letter}_proj" for role, letter in roles.items()}
        places[f"{prefix}attention_norm"] = f"{part}_layer_norm"

    def tensors(name):
        side = "encoder" if name.startswith("encoder.") else "decoder"
        first, *rest = name.removeprefix("encoder.").split(".")
        tables = {"embedding": "embed_tokens", "positions": "embed_positions"}
        place = tables.get(first) or f"layers.{first}.{places[rest[0]]}"
        return theirs.state_dict()[f"model.{side}.{place}.{'bias' if rest[1:] else 'weight'}"]

    assert_allclose(logits_of(model, tensors, source), expected, rtol=0, atol=1e-4)
