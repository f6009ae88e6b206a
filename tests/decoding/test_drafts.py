"""A draft model saves steps, and changes nothing else."""

import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import umbel
from tests.support import tiny
from tests.support.batches import Seen
from tests.support.decoders import DECODERS
from tests.support.hub_models import save, t5
from tests.support.spy import Spy
from tests.support.tiny import random_ids
from umbel.api import drafts

PROMPT = random_ids(20)
LONG = {"max_tokens": 100, "ignore_eos": True, "seed": 1}
FRESH = LONG | {"no_repeat_ngram": 2}  # so that lookup has nothing to find


@pytest.fixture(scope="module", autouse=True)
def a_cheap_draft():
    """Tiny models all take the same time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafts, "_step_cost", lambda *_, **__: 0.05)
        yield


def load(folder, draft, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*guesses can change bits here")
        return umbel.load(folder, draft=draft, **options)


def changed(folder, to, change):
    shutil.copytree(folder, to, dirs_exist_ok=True)
    tensors = load_file(to / "model.safetensors")
    save_file({name: change(name, t) for name, t in tensors.items()}, to / "model.safetensors")
    return to


def noisy(folder, to, noise):
    rng = np.random.default_rng(1)
    return changed(folder, to, lambda _, t: t + rng.normal(0, noise, t.shape).astype(t.dtype))


def watch_draft(model):
    """The rows of each of its steps."""
    engine, rows = model._thread.engine.draft, []
    run, engine.shared.clock = engine.runner.run, lambda: 0.0

    def counted(batch):
        rows.append(sum(len(s.tokens) - s.start for s in Seen.of(batch).spans))
        return run(batch)

    engine.runner.run = counted
    return rows


@pytest.fixture(scope="module")
def drafted(llama_folder, tmp_path_factory, backend):
    """Its draft is often right and often wrong."""
    with load(llama_folder, noisy(llama_folder, tmp_path_factory.mktemp("draft"), 0.01)) as model:
        yield model


@pytest.fixture
def only_native(backend):
    if backend != "native":
        pytest.skip("speculate='auto' guesses only where no bit changes")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "n": 2, "top_logprobs": 2, "top_p": 0.9},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "no_repeat_ngram": 3},
        {"typical_p": 0.8},
        {"min_tokens": 30, "eos_token_id": 71, "logit_bias": {71: 5}, "ignore_eos": False},
        {"context_length": 40, "context_stride": 9},
        {"regex": "([a-e]{3} ){9}x", "temperature": 0.3, "ignore_eos": False},
    ],
)
def test_the_output_and_the_events_are_the_same(drafted, options, same, backend):
    def run(speculate):
        given = LONG | {"max_tokens": 50} | options
        stream = drafted.stream([PROMPT, PROMPT[3:]], **given, speculate=speculate)
        events = sorted(stream, key=lambda event: (event.prompt_index, event.index))
        return events, [generation.completions for generation in stream.result()]

    expected, rows = run(0), watch_draft(drafted)
    assert not rows
    for speculate in [4, "auto"] if backend == "native" else [4]:
        assert run(speculate) == same(expected)
        assert rows
        rows.clear()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5},
        {"regex": "[a-k]{200}", "ignore_eos": False},
        {"dry_multiplier": 50, "dry_allowed_length": 1, "no_repeat_ngram": 0},
    ],
)
def test_a_draft_that_agrees_saves_most_steps(llama_folder, options, only_native):
    """It can agree on a sample only by drawing with the same noise, penalties and mask."""
    with load(llama_folder, llama_folder) as model:
        assert model.info.draft == str(llama_folder)
        spy = Spy(model)
        watch_draft(model)
        (text,) = model.generate(PROMPT, **FRESH | options | {"max_tokens": 60}).completions
        assert len(spy.batches) < len(text.tokens) / 2.5
        assert spy.settled_pages().held == 0
        spy.engine.draft.leases.collect()
        assert spy.engine.draft.pool.counts.held == 0


def test_a_useless_draft_is_left_to_rest(llama_folder, tmp_path, only_native):
    with load(llama_folder, noisy(llama_folder, tmp_path, 1.0)) as model:
        spy, rows = Spy(model), watch_draft(model)
        model.generate(PROMPT, **FRESH | {"max_tokens": 250})
        assert 5 < len(rows) < 25
        assert sum(spy.rows[1:]) < 250 + 25
        assert max(spy.rows[150:]) == 2  # but it is tried again


def test_lookup_goes_first_where_the_text_repeats(llama_folder, only_native):
    with load(llama_folder, llama_folder) as model:
        spy, rows = Spy(model), watch_draft(model)
        model.generate([70] * 40, **LONG, logit_bias={70: 99})
        assert (len(spy.batches), rows) == (10, [])


def test_a_long_prompt_is_not_read_twice_for_a_short_answer(llama_folder, only_native):
    with load(llama_folder, llama_folder) as model:
        rows = watch_draft(model)
        model.generate(random_ids(270), **FRESH | {"max_tokens": 30})
        assert rows == []
        model.generate(random_ids(270, seed=1), **FRESH | {"max_tokens": 30}, speculate=3)
        assert rows[:2] == [256, 16]  # and then in pieces, since others wait


def test_requests_share_the_drafts_steps(llama_folder):
    with load(llama_folder, llama_folder) as model:
        Spy(model)
        rows = watch_draft(model)
        model.generate([random_ids(8, seed) for seed in range(3)], **FRESH, speculate=3)
        assert rows[:3] == [27, 3, 3]


@pytest.mark.parametrize("sizes", [(tiny.VOCAB, 400), (400, tiny.VOCAB)])
def test_embeddings_may_be_padded_differently(tmp_path, sizes, same):
    folders = [tmp_path / "model", tmp_path / "draft"]
    for folder, size in zip(folders, sizes, strict=True):
        folder.mkdir()
        tiny.write_llama(folder, vocab=size)
    with load(*folders) as model:
        rows, last = watch_draft(model), sizes[0] - 1
        for prompt, options in (
            (PROMPT, {"regex": "[a-e]{30}", "ignore_eos": False}),
            ([*PROMPT, last], {}),
        ):
            given = LONG | {"max_tokens": 12, "temperature": 2} | options
            expected = model.generate(prompt, **given, speculate=0).completions
            assert model.generate(prompt, **given, speculate=3).completions == same(expected)
        assert rows


@pytest.mark.parametrize("fault", ["a short context", "NaN"])
def test_a_draft_that_cannot_go_on_does_no_harm(llama_folder, tmp_path, fault, same):
    factor = np.float32("nan" if fault == "NaN" else 1)
    changed(llama_folder, tmp_path, lambda name, t: t * factor if "model.norm" in name else t)
    tiny.edit_json(tmp_path / "config.json", max_position_embeddings=30)
    with load(llama_folder, tmp_path) as model:
        given = LONG | {"max_tokens": 25}
        expected = model.generate(PROMPT, **given, speculate=0).completions
        assert model.generate(PROMPT, **given, speculate=5).completions == same(expected)


def test_refusals(llama_folder, tmp_path):
    other = tiny.write_llama(tmp_path, tiny.sentencepiece_tokenizer, vocab=600)
    with pytest.raises(umbel.OptionError, match=r"draft=.* has another vocabulary: its token \d"):
        load(llama_folder, other)
    with pytest.raises(umbel.OptionError, match="tensor_parallel"):
        load(llama_folder, llama_folder, tensor_parallel=2)


def test_a_draft_that_will_not_be_used_is_told_of(llama_folder, backend, monkeypatch):
    monkeypatch.setattr(drafts, "_step_cost", lambda *_, **__: 0.5)
    cause = "takes 50% of the model's own" if backend == "native" else "only with speculate=N"
    with pytest.warns(UserWarning, match=cause):
        umbel.load(llama_folder, draft=llama_folder).close()


@pytest.mark.parametrize("config", [DECODERS["qwen3_5"], t5()], ids=["recurrent", "encoder"])
def test_recurrent_models_and_encoders(config, tmp_path, only_native):
    save(config, tmp_path)
    with load(tmp_path, tmp_path) as model:
        given = FRESH | {"max_tokens": 30, "temperature": 1.0}
        expected = model.generate(PROMPT, **given, speculate=0).completions
        spy = Spy(model)
        watch_draft(model)
        assert model.generate(PROMPT, **given, speculate=3).completions == expected
        assert len(spy.batches) < 20
