"""Same seed, same bits, with experts and recurrent layers."""

import pytest

import umbel
from tests.support.decoders import DECODERS
from tests.support.hub_models import save
from tests.support.spy import Spy
from tests.support.tiny import random_ids

PROMPT = random_ids(77)
OPTIONS = {"n": 3, "seed": 3, "max_tokens": 24, "temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module", params=["qwen3_5_moe", "lfm2", "gpt_oss", "gemma4, experts"])
def folder(request, tmp_path_factory):
    save(DECODERS[request.param], folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def load(folder, isa, monkeypatch):
    monkeypatch.setenv("UMBEL_ISA", isa)
    return lambda **options: umbel.load(folder, **options)


def smallest(load, tokens, **options):
    """With little more than one sequence of so many tokens needs."""
    for memory in (int(2e4 * 1.3**power) for power in range(30)):
        try:
            if (lm := load(cache_memory=memory, **options)).info.cache_tokens >= tokens:
                return lm
        except umbel.OptionError:
            continue
    raise AssertionError


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_samples_whatever_else_goes_on(load, dtype):
    expected = load(threads=1, dtype=dtype).generate(PROMPT, speculate=0, **OPTIONS).completions
    prompts = [random_ids(90, 1), [5], PROMPT[:70], PROMPT, [*PROMPT, 1]]
    for lm, rows in (load(threads=3, dtype=dtype), 256), (smallest(load, 128, dtype=dtype), 7):
        Spy(lm, batch_rows=rows)
        assert (
            lm.generate(prompts, **OPTIONS | {"seed": [9, 8, 7, 3, 6]})[3].completions == expected
        )
        assert lm.generate(PROMPT, **OPTIONS).completions == expected
    alone = lm.generate(PROMPT, use_cache=False, **OPTIONS | {"n": 1, "max_tokens": 3})
    assert alone.completions[0].logprobs == expected[0].logprobs[:3]
    scored = lm.generate(PROMPT + expected[0].tokens, max_tokens=0, prompt_logprobs=True)
    assert scored.prompt_logprobs[77:] == expected[0].logprobs


def test_beams(load):
    options = {"width": 6, "n": 4, "max_tokens": 20}
    alone = load(threads=1).beam_search(PROMPT, **options).completions
    assert smallest(load, 160).beam_search([PROMPT, [5] * 60], **options)[0].completions == alone


def test_guessing_ahead(load):
    options = OPTIONS | {"n": 1, "max_tokens": 80, "logit_bias": {5: 30, 6: 30}}
    expected = load().generate(PROMPT, speculate=0, **options).completions
    spy = Spy(lm := load())
    assert lm.generate(PROMPT, speculate=7, **options).completions == expected
    assert len(spy.rows) < 80
    assert sum(spy.rows) > 77 + 80  # so some guesses were wrong


def test_branches_that_are_kept(load):
    lm, tokens = load(), random_ids(40, 2)
    (expected,) = lm.score(PROMPT, [tokens]).completions
    forks = lm.prefill(PROMPT).fork(2)
    assert lm.advance(forks, [tokens[:9], tokens[::-1]])[0] == expected.logprobs[:9]
    assert lm.advance(forks[:1], [tokens[9:]]) == [expected.logprobs[9:]]


@pytest.mark.parametrize("reply", [3, 40, 100])
@pytest.mark.parametrize("rewritten", [False, True])
def test_a_second_turn_computes_at_most_a_page_of_the_first(folder, reply, rewritten):
    """A template may drop the end of its prompt, and the reply, as with a model that reasons."""
    spy = Spy(lm := umbel.load(folder))
    first = lm.generate(PROMPT, max_tokens=reply, temperature=1, seed=0, ignore_eos=True)
    kept = PROMPT[:-4] if rewritten else PROMPT + first.completions[0].tokens
    turn, before = kept + random_ids(20, 5), sum(spy.rows)
    second = lm.generate(turn, max_tokens=1)
    assert sum(spy.rows) - before <= 20 + spy.limits.page_size
    assert second.completions == umbel.load(folder).generate(turn, max_tokens=1).completions


@pytest.mark.parametrize("speculate", ["auto", 4])
def test_wrong_guesses_cost_little_with_few_states(tmp_path, speculate):
    """With no state to return to, each would compute its sequence again from the start."""
    save(DECODERS["qwen3_5"], tmp_path)
    spy = Spy(lm := umbel.load(tmp_path, cache_memory="240KB"))
    assert lm.info.cache_states == 2
    options = OPTIONS | {"max_tokens": 60, "logit_bias": {5: 30, 6: 30}}
    expected = umbel.load(tmp_path).generate(PROMPT[:20], **options).completions
    assert lm.generate(PROMPT[:20], speculate=speculate, **options).completions == expected
    assert sum(spy.rows) < 2 * (20 + 3 * 60)
