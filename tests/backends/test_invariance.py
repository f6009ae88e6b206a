"""Same seed, same bits: for each instruction set and dtype, whatever else is going on."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import umbel
from tests.support.blocks import mixed_llama
from tests.support.spy import Spy
from tests.support.tiny import random_ids

PROMPT = random_ids(77)
OPTIONS = {
    "n": 5,
    "seed": 3,
    "max_tokens": 36,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "top_logprobs": 2,
    "ignore_eos": True,
}
DTYPES = ["float32", "bfloat16", "float16", "int8", "int4"]
_EXPECTED = {}

# A product can see only its rows and its threads. The tests that vary those run GGML's blocks too.
with_blocks = pytest.mark.parametrize("dtype", [*DTYPES, "gguf"])


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    return mixed_llama().write(tmp_path_factory.mktemp("mixed") / "model.gguf")


@pytest.fixture
def load(llama_folder, every_type, isa, dtype, monkeypatch):
    monkeypatch.setenv("UMBEL_ISA", isa)
    if dtype == "gguf":
        return lambda **options: umbel.load(every_type, **options)
    return lambda **options: umbel.load(llama_folder, dtype=dtype, **options)


@pytest.fixture
def expected(load, isa, dtype):
    if (key := (isa, dtype)) not in _EXPECTED:
        _EXPECTED[key] = load(threads=1).generate(PROMPT, speculate=0, **OPTIONS).completions
    return _EXPECTED[key]


def among_others(lm):
    prompts = [random_ids(200, 1), [5], PROMPT[:70], PROMPT, [*PROMPT, 1], random_ids(33, 2)]
    return lm.generate(prompts, **OPTIONS | {"seed": [9, 8, 7, 3, 6, 5]})[3].completions


def test_a_limit_holds_as_many_tokens_on_every_cpu(load, dtype):
    # Two layers of two heads, whose keys have 22 terms, and whose values are padded to 32.
    token_bytes = 2 * 2 * (22 + 32) * (4 if dtype in ("float32", "float16") else 2)
    assert load(cache_memory=640 * token_bytes).info.cache_tokens == 640


@with_blocks
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_and_batches(load, expected, threads):
    assert load(threads=threads).generate(PROMPT, **OPTIONS).completions == expected
    assert among_others(load(threads=threads)) == expected


@with_blocks
def test_a_warm_cache(load, expected):
    lm = load()
    lm.generate(PROMPT[:50] + [3] * 30, max_tokens=1)
    partly, wholly = lm.generate(PROMPT, **OPTIONS), lm.generate(PROMPT, **OPTIONS)
    assert (partly.cached_tokens, wholly.cached_tokens) == (32, 64)
    assert partly.completions == wholly.completions == expected


def test_a_cache_that_is_too_small(load, expected):
    info = load().info
    page_bytes = info.cache_bytes // info.cache_tokens * 32
    lm = load(cache_memory=4 * page_bytes)  # one sequence of the five
    assert lm.generate(PROMPT, **OPTIONS).completions == expected
    assert among_others(load(cache_memory=8 * page_bytes)) == expected


def test_no_cache(load, expected):
    lm = load()
    spy = Spy(lm)
    assert lm.generate(PROMPT, use_cache=False, **OPTIONS | {"n": 2}).completions == expected[:2]
    assert sum(spy.rows) == 77 + 2 * sum(range(78, 77 + 36))


@with_blocks
@pytest.mark.parametrize("rows", [1, 2, 7, 32, 33])
def test_any_chunk_size(load, expected, rows):
    lm = load()
    spy = Spy(lm, batch_rows=rows)
    result = lm.generate(PROMPT, prompt_logprobs=True, **OPTIONS)
    assert max(spy.rows) == rows
    assert result.completions == expected
    scored = load().generate(PROMPT, prompt_logprobs=True, max_tokens=0)
    assert result.prompt_logprobs == scored.prompt_logprobs


@with_blocks
def test_generating_scoring_and_advancing_agree(load, expected):
    lm, completion = load(), expected[0]
    scored = lm.generate(PROMPT + completion.tokens, max_tokens=0, prompt_logprobs=True)
    assert scored.prompt_logprobs[77:] == completion.logprobs
    assert lm.advance([lm.prefill(PROMPT)], [completion.tokens]) == [completion.logprobs]


@pytest.mark.parametrize("method", [{}, {"groups": 2, "diversity": 0.5}, {"temperature": 1}])
def test_beams(load, method):
    options = {"width": 6, "n": 4, "max_tokens": 30, "seed": 0, **method}
    alone = (lm := load(threads=1)).beam_search(PROMPT, **options).completions
    cramped = load(threads=3, cache_memory=lm.info.cache_bytes // lm.info.cache_tokens * 32 * 5)
    Spy(cramped, batch_rows=40)
    assert cramped.beam_search([PROMPT, [5] * 60], **options)[0].completions == alone


@with_blocks
def test_guessing_ahead(load):
    options = {
        "max_tokens": 60,
        "ignore_eos": True,
        "logit_bias": {5: 30, 6: 30, 7: 30},
        "top_p": 0.9,
        "seed": 0,
    }
    expected = load().generate(PROMPT, speculate=0, **options).completions
    spy = Spy(lm := load())
    assert lm.generate(PROMPT, speculate=7, **options).completions == expected
    assert len(spy.rows) < 60


def test_other_threads(load, expected):
    lm = load()
    with ThreadPoolExecutor(6) as pool:
        others = [pool.submit(lm.generate, random_ids(20 * i + 1, i), n=3) for i in range(4)]
        mine = [pool.submit(lm.generate, PROMPT, **OPTIONS) for _ in range(2)]
        assert [future.result().completions for future in mine] == [expected, expected]
        assert all(len(future.result().completions) == 3 for future in others)
