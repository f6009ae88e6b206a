"""Tiny random models that transformers saves, with weights large enough to expose any detail."""

from copy import deepcopy

import numpy as np
import torch
import transformers
from numpy.testing import assert_allclose

from tests.support import oracle, tiny

IDS = tiny.random_ids(70)


def llama_like(kind="llama", **changes):
    sizes = {"hidden_size": 36, "intermediate_size": 51, "num_attention_heads": 6}
    sizes |= {"num_hidden_layers": 3, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    if kind not in ("llama", "gpt_neox"):
        sizes["num_key_value_heads"] = 2
    return transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCAB, **sizes | changes)


def gpt2(**changes):
    return transformers.GPT2Config(
        vocab_size=tiny.VOCAB, n_embd=35, n_head=5, n_layer=3, n_positions=99, **changes
    )


def t5(**changes):
    sizes = {"d_model": 36, "d_kv": 10, "d_ff": 51, "num_layers": 2, "num_heads": 3}
    sizes |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
    return transformers.T5Config(vocab_size=tiny.VOCAB, decoder_start_token_id=0, **sizes | changes)


def randomise(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        # A gain starts at 1, or at 0 if it is kept as its difference from that.
        is_gain = weight.ndim == 1 and name.endswith("weight") and weight.any()
        weight.data.normal_(float(is_gain), 0.25)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def save(config, folder, dtype=torch.float32, **options):
    model = oracle.auto_class(config).from_config(deepcopy(config))  # saving changes it
    randomise(model).to(dtype).save_pretrained(folder, **options)
    tiny.write_tokenizer(folder)
    return oracle.load(folder)


def assert_same(lm, model):
    if model.config.is_encoder_decoder:
        ours = lm.generate(IDS, max_tokens=40, ignore_eos=True).completions[0]
        expected = oracle.logprobs(model, [0, *ours.tokens[:-1]], source=IDS)
        assert ours.tokens == expected.argmax(-1).tolist()
        assert_allclose(ours.logprobs, expected.max(-1), rtol=0, atol=1e-4)
        return
    result = lm.generate(IDS, max_tokens=12, prompt_logprobs=True, ignore_eos=True)
    tokens = IDS + result.completions[0].tokens
    expected = oracle.logprobs(model, tokens[:-1])
    assert tokens[70:] == expected[69:].argmax(-1).tolist()
    actual = result.prompt_logprobs[1:] + result.completions[0].logprobs
    assert_allclose(actual, expected[np.arange(81), tokens[1:]], rtol=0, atol=1e-4)
