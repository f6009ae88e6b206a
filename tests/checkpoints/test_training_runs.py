"""What nanoGPT, llama2.c and LightGPT write, against a plain PyTorch model."""

import pickle
import sys

import pytest
import sentencepiece
import torch
from torch.nn import functional

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from tests.support.shell import run
from tests.support.trained import (
    CONTEXT,
    HEADS,
    LAYERS,
    WIDTH,
    Plain,
    sentencepiece_model,
    weights,
)
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.options import LoadOptions

CHARACTERS = sorted(set(tiny.TEXT + "\n"))
NANOGPT = weights(
    "transformer.h.{}.",
    **dict.fromkeys("qkv", "attn.c_attn"),
    **{"o": "attn.c_proj", "n1": "ln_1", "n2": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    **{"embed": "transformer.wte", "place": "transformer.wpe", "final": "transformer.ln_f"},
    head="lm_head",
)
LLAMA2C = weights(
    "layers.{}.",
    **{role: f"attention.w{role}" for role in "qkvo"},
    **{"gate": "feed_forward.w1", "down": "feed_forward.w2", "up": "feed_forward.w3"},
    **{"n1": "attention_norm", "n2": "ffn_norm", "embed": "tok_embeddings", "final": "norm"},
    head="output",
)
LIGHTGPT = weights(
    "body.{}.",
    **{"o": "attention.out_proj", "n1": "norm1", "n2": "norm2", "up": "mlp.layers.0"},
    **{"down": "mlp.layers.2", "embed": "token_embeddings", "final": "output_norm"},
    head="output_layer",
) | dict.fromkeys("qkv", "body.{}.attention.in_proj_weight")


def compiled(state):
    return {f"_orig_mod.{name}": tensor for name, tensor in state.items()}


def write_nanogpt(root, bias=True, vocab=64, **changes):
    switches = {"norm": "layer", "gated": False, "learned": True, "tied": True}
    model = Plain(vocab, 4 * WIDTH, bias=bias, activation=functional.gelu, **switches)
    state = model.state(NANOGPT) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    arguments = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": CONTEXT}
    arguments |= {"bias": bias, "vocab_size": vocab, "dropout": 0.2} | changes
    (root / "out").mkdir()
    saved = {"model": compiled(state), "model_args": arguments, "config": {"dataset": "plays"}}
    torch.save(saved | {"best_val_loss": torch.tensor(1.0)}, root / "out/ckpt.pt")
    (root / "data/plays").mkdir(parents=True)
    meta = {"itos": dict(enumerate(CHARACTERS)), "stoi": {c: i for i, c in enumerate(CHARACTERS)}}
    (root / "data/plays/meta.pkl").write_bytes(pickle.dumps(meta))
    return model


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt(tmp_path, bias):
    model = write_nanogpt(tmp_path, bias)
    lm = umbel.load(tmp_path / "out")
    model.assert_same(lm)
    assert lm.encode("猫 a") == [CHARACTERS.index(c) for c in "猫 a"]
    assert lm.encode("") == [CHARACTERS.index("\n")]
    drawn = lm.generate("a", n=30, temperature=9, max_tokens=20).completions
    assert max(max(completion.tokens) for completion in drawn) == len(CHARACTERS) - 1
    assert lm.generate("a", regex="[a-z]{4}", eos_token_id=0).text.isalpha()
    with pytest.raises(umbel.OptionError, match="lacks 'Z'"):
        lm.generate("Zoo")


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_norm_spares_the_head_with_or_without_a_bias(tmp_path, bias):
    write_nanogpt(tmp_path, bias)
    checkpoint = open_checkpoint(str(tmp_path / "out"), LoadOptions())
    assert checkpoint.architecture.embedding.least == "bfloat16"


def test_nanogpt_without_its_characters(tmp_path):
    write_nanogpt(tmp_path)
    meta = (tmp_path / "data/plays/meta.pkl").rename(tmp_path / "letters.pkl")
    assert "data/plays/meta.pkl" in refusal(tmp_path / "out/ckpt.pt")
    assert umbel.load(tmp_path / "out", tokenizer=meta).tokenizer.size == len(CHARACTERS)


@pytest.mark.hub
def test_nanogpt_with_gpt2s_padded_vocabulary(tmp_path):
    write_nanogpt(tmp_path, vocab=50304)
    (tmp_path / "data/plays/meta.pkl").unlink()
    lm = umbel.load(tmp_path / "out")
    assert (lm.encode("Hello"), lm.encode(""), lm.eos_token_ids) == ([15496], [198], [50256])
    assert umbel.load(tmp_path / "out", tokenizer="r50k_base").encode("Hello") == [15496]


def test_a_setting_of_an_edited_script(tmp_path):
    write_nanogpt(tmp_path, use_alibi=True)
    assert "use_alibi" in refusal(tmp_path / "out")


@pytest.mark.parametrize("kv_heads", [None, 1])
def test_llama2c(tmp_path, kv_heads):
    model = Plain(340, kv_heads=kv_heads or HEADS, theta=10000, tied=True)
    arguments = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": kv_heads}
    arguments |= {"vocab_size": 340, "multiple_of": 4, "max_seq_len": CONTEXT, "dropout": 0.0}
    for name in "out", "data":
        (tmp_path / name).mkdir()
    torch.save({"model": model.state(LLAMA2C), "model_args": arguments}, tmp_path / "out/ckpt.pt")
    assert "tokenizer.model" in refusal(tmp_path / "out")
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model("unigram"))  # not this run's
    (tmp_path / "data/tok340.model").write_bytes(sentencepiece_model())
    lm = umbel.load(tmp_path / "out")
    model.assert_same(lm)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    assert lm.encode("Once upon") == [1, *theirs.encode("Once upon")]
    assert lm.encode("") == [1]
    assert lm.generate("Once", logit_bias={1: 99}).completions[0].finish_reason == "stop"
    word = theirs.piece_to_id("▁a")
    assert lm.generate("Once", logit_bias={word: 99}, max_tokens=2).text == " a a"


@pytest.fixture
def lightgpt(tmp_path):
    model = Plain(tiny.VOCAB, 2 * WIDTH, gated=False, tied=True, eps=1.1920929e-7)
    arguments = {"vocabulary_size": tiny.VOCAB, "embedding_dimensions": WIDTH, "num_heads": HEADS}
    arguments |= {"num_layers": LAYERS, "feed_forward_ratio": 2, "dropout": 0.1}
    arguments |= {"padding_index": -100, "eos_index": 1}
    saved = {"model": compiled(model.state(LIGHTGPT)), "model_args": arguments}
    torch.save(saved | {"token_encoding": "no_such_base"}, tmp_path / "checkpoint.pt")
    model.options = {"tokenizer": str(tiny.write_tokenizer(tmp_path / "text"))}
    return model


def write_lora(path, model, prefix="model._orig_mod."):
    lora = {}
    for stem, roles in {
        "body.1.attention.parametrizations.in_proj_weight": ["1.q", "1.k", "1.v"],
        "body.0.mlp.layers.2.parametrizations.weight": ["0.down"],
    }.items():
        outputs, inputs = len(roles) * WIDTH, model.w[roles[0]].shape[1]
        a, b = torch.randn(4, inputs) / 4, torch.randn(outputs, 4) / 4
        lora |= {f"{prefix}{stem}.0.lora_a": a, f"{prefix}{stem}.0.lora_b": b}
        for role, change in zip(roles, (0.7 * b @ a).split(WIDTH), strict=True):
            model.w[role] = model.w[role] + change
    torch.save({"lora": lora, "lora_args": {"rank": 4, "alpha": 0.7, "dropout": 0.1}}, path)
    return path


def test_lightgpt(tmp_path, lightgpt):
    assert "no_such_base" in refusal(tmp_path)
    lm = umbel.load(tmp_path, **lightgpt.options)
    lightgpt.assert_same(lm, context=1024)
    assert lm.eos_token_ids == [1]
    assert lm.encode("</s>") != lm.encode("</s>", parse_special=True) == [1]
    longer = lm.generate([5] * 1030, max_tokens=1, context_length=2000, overflow="stop")
    assert longer.completions[0].score == pytest.approx(
        lightgpt.logprobs([5] * 1030)[-1].max(), abs=1e-4
    )


def test_lightgpts_adapter_and_its_template(tmp_path, lightgpt):
    lora = write_lora(tmp_path / "lora.pt", lightgpt)
    for source, adapter in (tmp_path, lora), (lora, None):
        lm = umbel.load(source, adapter=adapter, **lightgpt.options)
        lightgpt.assert_same(lm, context=1024)
    framed = "<|im_start|>user\nHi\n<|im_end|>"
    assert lm.encode("Hi") == lm.encode(framed) == lm.tokenizer.encode(framed)
    chat = lm.encode([{"role": "user", "content": "Hi"}])
    assert lm.tokenizer.decode(chat) == f"{framed}\n\n<|im_start|>assistant\n"
    assert lm.score("Hi", [" a"]).completions[0].tokens == lm.tokenizer.encode(" a")


def test_lightgpts_closing_marker_ends_a_reply(tmp_path, lightgpt):
    lm = umbel.load(write_lora(tmp_path / "lora.pt", lightgpt), **lightgpt.options)
    said = "Yes.\n<|im_end|>\n"
    script = lm.tokenizer.encode(said)

    def reply(prompt):
        tokens = iter(script)

        def recite(_, logits):
            logits[next(tokens)] += 1e4
            return logits

        return lm.generate(prompt, max_tokens=len(script), processors=[recite]).completions[0]

    chat = reply([{"role": "user", "content": "Hi"}])
    assert (chat.text, chat.finish_reason) == ("Yes.", "stop")
    assert reply("Hi").text == said  # as its own script prints it


def test_a_lightgpt_adapter_that_matches_nothing(tmp_path, lightgpt):
    lora = write_lora(tmp_path / "lora.pt", lightgpt, prefix="other.")
    assert "has no other.body.1" in refusal(tmp_path, adapter=lora, **lightgpt.options)


def test_lightgpts_own_command_line(tmp_path, lightgpt):
    lora = write_lora(tmp_path / "lora.pt", lightgpt)
    flags = f"--checkpoint_path {tmp_path}/checkpoint.pt --lora_path {lora} --max_tokens 5 "
    flags += f"--num_candidates 2 --beam_width 4 --seed 0 --tokenizer {tmp_path}/text"
    out, _ = run([sys.executable, "-m", "umbel", "beam", "Hi"], *flags.split())
    best = umbel.load(lora, **lightgpt.options).beam_search("Hi", width=4, max_tokens=5)
    assert out.startswith(f"Sequence #1 (score {best.completions[0].score:.4f})\n{best.text}\n")
