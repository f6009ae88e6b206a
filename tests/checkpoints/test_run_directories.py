"""Run directories, whatever their authors called things."""

import json
import sys

import pytest
import torch

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from tests.support.shell import run
from tests.support.trained import CS336, WIDTH, Plain, names, weights, write_run

VOCAB = tiny.VOCAB + 1
SPELLINGS = {
    "the handout's": CS336,
    "capitals": names(
        "transformer_blocks.{}.",
        **{role: f"attention.W{role.upper()}.W" for role in "qkvo"},
        **{"gate": "feed_forward.W1", "down": "feed_forward.W2", "up": "feed_forward.W3"},
        **{"n1": "norm1.gain", "n2": "norm2.gain", "final": "final_norm.gain"},
        **{"embed": "embedding.matrix", "head": "lm_head.W"},
    ),
    "fused, swapped and wrapped": names(
        "module.blocks.{}._orig_mod.",
        **dict.fromkeys("qkv", "attn.qkv_proj.weight"),
        **{"o": "attn.out_proj.weight", "gate": "ffn.w1", "up": "ffn.w2", "down": "ffn.w3"},
        **{"n1": "ln1.g", "n2": "ln2.scale", "final": "module.ln_final.g"},
        **{"embed": "module.tok_emb.weight", "head": "module.lm_head.weight"},
    ),
    "o_proj": weights(
        "layers.{}.",
        **{role: f"attn.{role}_proj" for role in "qkvo"},
        **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
        **{"n1": "ln1", "n2": "ln2", "final": "norm", "embed": "token_embedding", "head": "head"},
    ),
}


@pytest.fixture
def model():
    return Plain(VOCAB, theta=500.0)


def edit_state(folder, change):
    saved = torch.load(folder / "latest.pt")
    change(saved["model_state_dict"])
    torch.save(saved, folder / "latest.pt")


@pytest.mark.parametrize(
    ("spelling", "key"),
    [*zip(SPELLINGS, ["model_state", "model", "state_dict", None], strict=True)],
)
def test_names(tmp_path, model, spelling, key):
    model.assert_same(umbel.load(write_run(tmp_path, model, SPELLINGS[spelling], key)))


@pytest.mark.parametrize(
    ("switches", "config"),
    [
        ({"theta": None}, {}),
        ({"theta": None}, {"rope_theta": 10000, "remove_rope": True}),
        ({"theta": 99.0, "norm": None}, {"remove_rmsnorm": True}),
        ({"theta": 99.0, "post": True}, {"use_post_norm": True, "ffn_type": None}),
        ({"theta": 99.0, "gated": False, "inner": 4 * WIDTH}, {"ffn_type": "silu"}),
    ],
    ids=str,
)
def test_ablations(tmp_path, switches, config):
    model = Plain(VOCAB, **switches)
    places = CS336 if model.gated else CS336 | {"up": CS336["gate"]}
    model.assert_same(umbel.load(write_run(tmp_path, model, places, **config)))


def test_a_bare_config_and_state_dict_with_saved_buffers(tmp_path, model):
    write_run(tmp_path, model)
    config = json.loads((tmp_path / "run_config.json").read_text())["model_config"]
    (tmp_path / "model_config.json").write_text(json.dumps(config))
    buffers = ["layers.0.attn.rope.cos", "positional_encoder._freq_cis_cache", "layers.1.attn.mask"]
    state = model.state(CS336) | dict.fromkeys(buffers, torch.ones(3, 3, dtype=torch.bool))
    torch.save(state, tmp_path / "model.pt")
    for name in "run_config.json", "latest.pt":
        (tmp_path / name).unlink()
    model.assert_same(umbel.load(tmp_path))


def test_the_run_and_the_model_in_two_configs(tmp_path, model):
    config = json.loads((write_run(tmp_path, model) / "run_config.json").read_text())
    tiny.edit_json(tmp_path / "run_config.json", model_config=None)
    assert "d_model is missing" in refusal(tmp_path)
    (tmp_path / "model_config.json").write_text(json.dumps(config["model_config"]))
    lm = umbel.load(tmp_path)
    model.assert_same(lm)
    assert lm.eos_token_ids == [tiny.VOCAB]


@pytest.mark.parametrize("key", ["config", "args"])
def test_a_checkpoints_own_flat_config_comes_before_the_projects(tmp_path, model, key):
    folder = write_run(tmp_path / "run", model)
    config = json.loads((folder / "run_config.json").read_text())
    config |= config.pop("model_config")
    (folder / "run_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 10}))
    config |= {"weight_decay": 0.1, "betas": (0.9, 0.95), "eps": 0.5, "max_iters": 9}
    config |= {"learning_rate": 0.1, "train_data": "a.npy", "out_dir": "out", "max_seq_len": 99}
    extras = {key: config, "model_args": torch.ones(2)}
    torch.save(torch.load(folder / "latest.pt") | extras, folder / "latest.pt")
    lm = umbel.load(folder)
    model.assert_same(lm)
    assert lm.eos_token_ids == [tiny.VOCAB]


def test_hidden_files_are_passed_over(tmp_path, model):
    (write_run(tmp_path, model) / "latest.pt").rename(tmp_path / "step_9.pt")
    (tmp_path / "merges.pkl").rename(tmp_path / "bpe_merges.pkl")
    for name in "step_9.pt", "vocab.pkl", "bpe_merges.pkl":
        (tmp_path / f"._{name}").write_text("")
    model.assert_same(umbel.load(tmp_path, tokenizer=tmp_path))


def test_special_tokens(tmp_path, model):
    lm = umbel.load(write_run(tmp_path, model))
    assert lm.eos_token_ids == [tiny.VOCAB]  # appended, since the vocabulary lacks it
    assert lm.encode("<|endoftext|></s>") == [tiny.VOCAB, 1]
    given = umbel.load(tmp_path, tokenizer=tmp_path / "vocab.pkl")
    assert given.encode("a<|endoftext|>") == lm.encode("a<|endoftext|>")


def test_paths_relative_to_where_training_ran(tmp_path, model, monkeypatch):
    folder = write_run(tmp_path / "project/runs/tiny", model)
    tiny.edit_json(folder / "run_config.json", vocab_path="bpe/v.pkl", merges_path="m.pkl")
    assert "vocab_path" in refusal(folder)
    (tmp_path / "project/bpe").mkdir()
    (folder / "vocab.pkl").rename(tmp_path / "project/bpe/v.pkl")
    (tmp_path / "here").mkdir()
    (folder / "merges.pkl").rename(tmp_path / "here/m.pkl")
    monkeypatch.chdir(tmp_path / "here")
    model.assert_same(umbel.load(folder))


def test_choosing_among_checkpoints(tmp_path, model):
    write_run(tmp_path, model)
    (tmp_path / "latest.pt").rename(tmp_path / "step_900.pt")
    (tmp_path / "step_100.pt").write_text("")
    assert "step_100.pt, step_900.pt" in refusal(tmp_path)
    flags = f"--run-dir {tmp_path} --checkpoint {tmp_path}/step_900.pt --prompt Once --json "
    flags += "--max-new-tokens 50 --strategy greedy --context-stride 1 --no-kv-cache --device cpu"
    out, _ = run([sys.executable, "-m", "umbel", "generate"], *flags.split())
    expected = umbel.load(tmp_path / "step_900.pt").generate("Once", max_tokens=50)
    assert json.loads(out)["text"] == expected.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda s: s.update({"layers.0.attn.q_norm.weight": torch.ones(8)}),
            "layers.0.attn.q_norm",
        ),
        (lambda s: s.update({"layers.0.attn.q_proj.bias": torch.ones(24)}), "q_proj.bias"),
        (lambda s: s.update({"pos_emb.weight": torch.ones(40, 24)}), "pos_emb"),
        (lambda s: s.update({"output.weight": s["lm_head.weight"]}), "lm_head.weight, output"),
        (lambda s: s.pop("layers.1.attn.v_proj.weight"), "lack 1.value"),
        (lambda s: s.pop("lm_head.weight"), "lack head"),
        (lambda s: s.update({"ln_final.weight": torch.ones(23)}), "shape (23,), not (24,)"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, model, change, words):
    edit_state(write_run(tmp_path, model), change)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"qk_norm": True}, "qk_norm"),
        ({"activation_name": "gelu"}, "activation_name"),
        ({"alibi_bias": True}, "alibi_bias"),
        ({"drop_rope": True}, "drop_rope"),
        ({"model_type": "mine"}, "model_type"),
        ({"ffn_type": "geglu"}, "ffn_type"),
        ({"remove_rmsnorm": True}, "no place for"),
        ({"num_heads": 5}, "does not divide"),
        ({"d_ff": 50}, "shape"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, model, config, words):
    assert words in refusal(write_run(tmp_path, model, **config))


def test_w2_and_w3_cannot_be_told_apart_if_they_are_square(tmp_path):
    model = Plain(VOCAB, inner=WIDTH)
    assert "w2 and w3" in refusal(write_run(tmp_path, model, d_ff=WIDTH))
    model.assert_same(umbel.load(write_run(tmp_path, model, SPELLINGS["o_proj"], d_ff=WIDTH)))
