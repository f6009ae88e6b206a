"""A plain PyTorch decoder with the switches of the training scripts, and their files."""

import io
import json
import pickle
from functools import cache

import numpy as np
import sentencepiece
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from tests.support import tiny
from umbel.text.json_tokenizer import BYTE_OF

WIDTH, HEADS, LAYERS, CONTEXT = 24, 3, 2, 40


class Plain:
    def __init__(self, vocab, inner=52, kv_heads=HEADS, **switches):
        self.norm, self.eps, self.post = switches.pop("norm", "rms"), 1e-5, False
        self.theta, self.learned, self.bias, self.tied = None, False, False, False
        self.gated, self.activation = True, functional.silu
        vars(self).update(switches)
        keys = WIDTH // HEADS * kv_heads
        layer = {"q": (WIDTH, WIDTH), "k": (keys, WIDTH), "v": (keys, WIDTH), "o": (WIDTH, WIDTH)}
        layer |= {"up": (inner, WIDTH), "down": (WIDTH, inner)}
        layer |= {"gate": (inner, WIDTH)} if self.gated else {}
        layer |= {"n1": (WIDTH,), "n2": (WIDTH,)} if self.norm else {}
        shapes = {f"{i}.{role}": shape for i in range(LAYERS) for role, shape in layer.items()}
        shapes |= {"final": (WIDTH,)} if self.norm else {}
        shapes |= {f"{name}+": shape[:1] for name, shape in shapes.items() if self.bias}
        shapes |= {"embed": (vocab, WIDTH), "head": (vocab, WIDTH)}
        shapes |= {"place": (CONTEXT, WIDTH)} if self.learned else {}
        torch.manual_seed(0)
        self.w = {n: torch.randn(s) / 4 + (len(s) == 1 and "+" not in n) for n, s in shapes.items()}
        self.w["embed"] /= 50 if self.norm else 1  # small enough for a norm's epsilon to show
        self.w["head"] = self.w["embed" if self.tied else "head"]
        if self.tied:
            self.w["final"] *= 50

    def state(self, names):
        """`names` has a file's name for each role. Roles with one name are stacked."""
        stacks = {}
        for name, tensor in self.w.items():
            layer, _, role = name.removesuffix("+").rpartition(".")
            key = names[role].format(layer)
            key = key.replace("weight", "bias") if "+" in name else key
            stacks.setdefault(key, []).append(tensor)
        return {key: torch.cat(stack) for key, stack in stacks.items()}

    def logprobs(self, ids):
        x = self.w["embed"][ids] + (self.w["place"][: len(ids)] if self.learned else 0)
        for i in range(LAYERS):
            for part, norm in (self._attend, f"{i}.n1"), (self._feed, f"{i}.n2"):
                if self.post:
                    x = self._norm(x + part(x, i), norm)
                else:
                    x = x + part(self._norm(x, norm), i)
        return self._linear(self._norm(x, "final"), "head").double().log_softmax(-1).numpy()

    def _linear(self, x, name):
        return functional.linear(x, self.w[name], self.w.get(f"{name}+"))

    def _norm(self, x, name):
        if self.norm == "layer":
            return functional.layer_norm(x, [WIDTH], self.w[name], self.w.get(f"{name}+"), self.eps)
        return functional.rms_norm(x, [WIDTH], self.w[name], self.eps) if self.norm else x

    def _attend(self, x, i):
        size = WIDTH // HEADS
        q, k, v = (
            self._linear(x, f"{i}.{r}").view(len(x), -1, size).transpose(0, 1) for r in "qkv"
        )
        if self.theta:  # neighbouring elements as complex numbers
            angles = torch.arange(len(x))[:, None] * self.theta ** (
                -torch.arange(0, size, 2) / size
            )
            pairs = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (q, k))
            q, k = (torch.view_as_real(p * (1j * angles).exp()).flatten(-2) for p in pairs)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self._linear(y.transpose(0, 1).flatten(1), f"{i}.o")

    def _feed(self, x, i):
        up = self._linear(x, f"{i}.up")
        hidden = self.activation(self._linear(x, f"{i}.gate")) * up if self.gated else None
        return self._linear(hidden if self.gated else self.activation(up), f"{i}.down")

    def assert_same(self, lm, context=CONTEXT):
        """Past the context too, where the last tokens are recomputed."""
        ids = np.random.default_rng(0).integers(0, 40, 30).tolist()
        ours = lm.generate(ids, max_tokens=16, ignore_eos=True).completions[0]
        assert len(ours.tokens) == 16
        for token, logprob in zip(ours.tokens, ours.logprobs, strict=True):
            expected = self.logprobs(ids[-context:])[-1]
            assert token == expected[: lm.tokenizer.size].argmax()
            assert_allclose(logprob, expected[token], rtol=0, atol=1e-4)
            ids.append(token)


def names(layer, **places):
    """The roles of a layer go under `layer`."""
    outside = ("embed", "place", "final", "head")
    return {role: name if role in outside else layer + name for role, name in places.items()}


def weights(layer, **places):
    return {role: f"{name}.weight" for role, name in names(layer, **places).items()}


CS336 = weights(
    "layers.{}.",
    **{role: f"attn.{role}_proj" for role in "qkv"},
    o="attn.output_proj",
    n1="ln1",
    n2="ln2",
    gate="ffn.w1",
    down="ffn.w2",
    up="ffn.w3",
    embed="token_embeddings",
    final="ln_final",
    head="lm_head",
)


@cache
def bpe():
    """The vocabulary and the merges of the tiny tokenizer, as bytes."""
    model = json.loads(tiny.byte_level_tokenizer())["model"]

    def raw(token):
        return bytes(BYTE_OF[character] for character in token)

    vocabulary = {index: raw(token) for token, index in model["vocab"].items()}
    return vocabulary, [(raw(left), raw(right)) for left, right in model["merges"]]


def write_run(folder, model, places=CS336, key="model_state_dict", **changes):
    config = {"vocab_size": tiny.VOCAB + 1, "context_length": CONTEXT, "d_model": WIDTH}
    config |= {"num_layers": LAYERS, "num_heads": HEADS, "d_ff": 52, "rope_theta": model.theta}
    run = {"vocab_path": "/elsewhere/vocab.pkl", "merges_path": "out\\merges.pkl", "lr": 1e-3}
    run |= {"special_tokens": ["<|endoftext|>", *tiny.SPECIALS], "model_config": config | changes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run_config.json").write_text(json.dumps(run))
    for name, data in zip(("vocab.pkl", "merges.pkl"), bpe(), strict=True):
        (folder / name).write_bytes(pickle.dumps(data))
    state = model.state(places)
    torch.save({key: state, "iteration": 9} if key else state, folder / "latest.pt")
    return folder


@cache
def sentencepiece_model(kind="bpe"):
    """As llama2.c trains one, or as T5's: it normalises, and drops what it does not know."""
    settings = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 60}
    if kind == "bpe":
        settings = {"byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 340}
        settings["remove_extra_whitespaces"] = False
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.split(". ")),
        model_writer=model,
        model_type=kind,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()
