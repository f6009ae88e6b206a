"""BART, Marian and mT5 on tiny random models, against transformers and PEFT."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import umbel
from tests.checkpoints.test_adapters import ALL, train
from tests.support import oracle, tiny
from tests.support.hub_models import IDS, assert_same
from tests.support.seq2seq_models import bart, edit_weights, marian, mt5, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIGS = {
    "bart": bart(),
    "bart, scaled": bart(scale_embedding=True, activation_function="relu"),
    "marian": marian(),
    "mt5": mt5(),
}
FIRST, END, PAD = tiny.BOS, tiny.EOS, 2


@pytest.mark.parametrize("name", CONFIGS)
def test_against_transformers(tmp_path, name):
    model = save(CONFIGS[name], tmp_path)
    lm = umbel.load(tmp_path)
    assert_same(lm, model)
    # Greedy text of a random model may be one token over and over, so score a random one too.
    targets = tiny.random_ids(99, seed=1)
    expected = oracle.logprobs(model, [0, *targets[:-1]], source=IDS)[np.arange(99), targets]
    assert_allclose(lm.score(IDS, [targets]).completions[0].logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["bart", "marian", "mt5"])
def test_lora(tmp_path, name):
    model = train(save(CONFIGS[name], tmp_path / "base"), tmp_path / "lora", ALL)
    assert_same(umbel.load(tmp_path / "lora"), model)


def test_an_mt5_with_a_head_of_its_own_as_the_published_ones_have(tmp_path):
    model = save(mt5(), tmp_path)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    edit_weights(tmp_path, **{"lm_head.weight": model.lm_head.weight.data})
    tiny.edit_json(tmp_path / "config.json", tie_word_embeddings=False, transformers_version="4.9")
    assert_same(umbel.load(tmp_path), model)


@pytest.fixture(scope="module")
def forcing(tmp_path_factory, backend):
    """Its settings force the first token and the last, and ban one that it likes."""
    folder = tmp_path_factory.mktemp("forcing")
    liked = oracle.greedy(save(bart(), folder), IDS, 3)[-1]
    rules = {"forced_bos_token_id": FIRST, "forced_eos_token_id": END, "bad_words_ids": [[liked]]}
    tiny.edit_json(folder / "generation_config.json", **rules)
    with umbel.load(folder) as lm:
        yield lm, oracle.load(folder)


@pytest.mark.parametrize("max_tokens", [1, 2, 12])
def test_forced_and_banned_tokens_are_those_of_transformers(forcing, max_tokens):
    lm, model = forcing
    (ours,) = lm.generate(IDS, max_tokens=max_tokens).completions
    assert oracle.all_tokens(ours) == oracle.greedy(model, IDS, max_tokens)
    assert (ours.end_token, ours.finish_reason) == (END, "length")
    raw = oracle.logprobs(model, [0, *ours.tokens], source=IDS)
    assert ours.score == pytest.approx(raw[range(max_tokens), [*ours.tokens, END]].sum(), abs=1e-3)


def test_beams_with_forced_tokens_are_those_of_transformers(forcing):
    options = {"length_penalty": 2.0, "no_repeat_ngram": 3, "min_tokens": 4, "early_stopping": True}
    oracle.assert_same_beams(*forcing, IDS, width=4, n=4, max_tokens=12, ends=[END], **options)


@pytest.mark.parametrize(
    "method",
    [
        {"n": 3, "temperature": 1.0, "speculate": 3},
        {"n": 3, "typical_p": 0.9},
        {"width": 4, "n": 4, "groups": 2, "diversity": 9.0},
        {"width": 3, "n": 3, "temperature": 1.0},
    ],
    ids=str,
)
def test_every_method_forces_them(forcing, method):
    lm, options = forcing[0], method | {"seed": 0, "max_tokens": 6}
    completions = lm.generate(IDS, min_tokens=5, **options).completions
    assert [(c.tokens[0], c.end_token) for c in completions] == [(FIRST, END)] * method["n"]
    for constraint in {"choices": ["an", "at"]}, {"regex": "a[nt]"}:
        for completion in lm.generate(IDS, **options, **constraint).completions:
            assert (completion.tokens[0], completion.text in ("an", "at")) == (FIRST, True)


def test_a_callers_options_outrank_the_forced_end(forcing):
    for options in {"min_tokens": 5}, {"never_end": True}, {"eos_token_id": PAD}:
        assert len(forcing[0].generate(IDS, max_tokens=5, **options).completions[0].tokens) == 5


def test_a_text_is_scored_after_the_forced_token_and_ids_as_they_are(forcing):
    lm = forcing[0]
    text, spelled, ids = lm.score(IDS, ["a", "<s>a", lm.encode("a")]).completions
    assert text.tokens == spelled.tokens == [FIRST, *ids.tokens]
    branch = lm.prefill(IDS)
    lm.advance([branch], [text.tokens])
    assert lm.score(branch, ["a"]).completions[0].tokens == ids.tokens


def test_an_input_past_the_encoders_positions_is_refused(forcing):
    lm = forcing[0]
    assert lm.generate(tiny.random_ids(99), max_tokens=1).completions
    for prompt in tiny.random_ids(100), "a time " * 20_000:
        with pytest.raises(umbel.OptionError, match=r"context holds 99\. Shorten or split it"):
            lm.generate(prompt, overflow="slide")
