"""What options can make costly stays bounded: counted in rows, steps and bytes."""

import itertools
import time
import tracemalloc

import pytest

import umbel
from tests.support import tiny
from tests.support.spy import Spy
from umbel.decoding.task import Task

PAGE = 32
METHODS = [
    {"n": 5, "temperature": 1, "speculate": 3},
    {"width": 5, "n": 3},
    {"width": 4, "groups": 2, "diversity": 1.0},
    {"width": 4, "n": 4, "temperature": 1},
]
COSTS = [
    {"regex": "[a-z ]{3,9}"},
    {"processors": [lambda tokens, logits: logits + len(tokens) % 3 * (logits > 1)]},
    {"no_repeat_ngram": 2, "stop": "the", "prompt_logprobs": True, "context_length": 7},
]


@pytest.mark.parametrize("cost", COSTS, ids=lambda cost: next(iter(cost)))
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_method_that_pauses_everywhere_gives_the_same(lm, method, cost):
    options = {"max_tokens": 12, "seed": 0} | method | cost
    prompts = ["Once upon a time, once upon a", "The user asks"]
    expected = [(g.completions, g.prompt_logprobs) for g in lm.generate(prompts, **options)]
    lm._thread.engine.shared.clock = itertools.count().__next__  # each look at it takes a second
    with lm.stream("a", max_tokens=10**9, ignore_eos=True, overflow="slide", context_stride=99):
        assert [(g.completions, g.prompt_logprobs) for g in lm.generate(prompts, **options)] == (
            expected
        )


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_stream_has_its_steps_between_the_calls_of_a_slow_processor(lm, method):
    spy, seconds, steps = Spy(lm), [0.0], []
    lm._thread.engine.shared.clock = lambda: seconds[0] + 0.1 * len(spy.batches)

    def slow(_, logits):
        seconds[0] += 1
        steps.append(len(spy.batches))
        return logits

    with lm.stream("a", max_tokens=10**9, ignore_eos=True, overflow="slide", context_stride=99):
        lm.generate("b b b b", max_tokens=3, never_end=True, processors=slow, **method)
    assert len(steps) > 4
    assert min(later - earlier for earlier, later in itertools.pairwise(steps)) >= 8


@pytest.mark.parametrize(
    "call",
    [
        lambda lm, ids: lm.generate(ids, max_tokens=0, prompt_logprobs=True, top_logprobs=2),
        lambda lm, ids: lm.score(ids[:1], [ids[1:]], top_logprobs=2),
    ],
    ids=["prompt", "continuation"],
)
def test_a_stream_has_its_steps_while_a_scored_text_gets_its_alternatives(lm, monkeypatch, call):
    spy, steps, real = Spy(lm), [], Task.alternatives
    lm._thread.engine.shared.clock = lambda: 0.1 * (len(steps) + len(spy.batches))

    def slow(task, top):
        steps.extend([len(spy.batches)] * bool(top))
        return real(task, top)

    monkeypatch.setattr(Task, "alternatives", slow)
    with lm.stream("a", max_tokens=10**9, ignore_eos=True, overflow="slide", context_stride=99):
        call(lm, tiny.random_ids(41))
    assert len(steps) == 40
    assert len(set(steps)) >= 20


def test_a_mask_that_takes_too_long_fails_its_own_request(lm, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.3).__next__)
    other = lm.submit("a", max_tokens=200, ignore_eos=True)
    with pytest.raises(umbel.OptionError, match=r"regex cannot be used: .* limit of 0.25 seconds"):
        lm.generate("a", regex="b+")
    assert len(other.result().completions[0].tokens) == 200


def test_one_slow_mask_is_forgiven(lm, monkeypatch):
    """The first grammar that spells a special token has the tokenizer copied within a mask."""
    expected = lm.generate("a", regex="b{9}").text
    monkeypatch.setattr(time, "thread_time", itertools.chain([0], itertools.repeat(9)).__next__)
    assert lm.generate("a", regex="b{9}").text == expected


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.1},
        {"no_repeat_ngram": 3},
        {"no_repeat_ngram": 20_000},
        {"speculate": 4},
    ],
    ids=str,
)
def test_samples_do_not_each_copy_a_long_prompt(shared_model, option):
    prompt, options = tiny.random_ids(30_000), {"context_length": 8, "max_tokens": 3, "seed": 0}
    peak = peak_bytes(lambda: shared_model.generate(prompt, n=256, **options, **option))
    assert peak < 256 * len(prompt) / 1.5  # under a byte for each token of each


def test_scoring_a_long_text_makes_its_windows_as_it_goes(lm):
    prompt, most = tiny.random_ids(2000), []
    spy = Spy(lm)
    run = spy.run
    spy.run = lambda batch: most.append(len(spy.engine.running[0].branches)) or run(batch)
    scores = lm.generate(prompt, context_length=40, max_tokens=0, prompt_logprobs=True)
    assert len(scores.prompt_logprobs) == 2000
    assert max(most) < 110


def test_n_grams_of_equal_tokens_ban_one(lm, monkeypatch):
    sample, banned = (logits := lm._thread.engine.runner._logits).sample, []
    monkeypatch.setattr(logits, "sample", lambda b: banned.append(b.edits[0].banned) or sample(b))
    lm.generate([7] * 300, no_repeat_ngram=100, max_tokens=1)
    assert [list(each) for each in banned] == [[7]]


@pytest.mark.parametrize("share", [0.75, 0.5])
@pytest.mark.parametrize(
    "method",
    [
        {"width": 16, "no_repeat_ngram": 2},
        {"width": 8, "groups": 8, "diversity": 2.0},
        {"width": 12, "n": 12, "temperature": 1, "seed": 0},
    ],
    ids=str,
)
def test_beams_in_a_small_cache_recompute_about_what_it_forces(llama_folder, method, share):
    prompt, options = tiny.random_ids(23, 23), {"max_tokens": 64, "never_end": True} | method
    with umbel.load(llama_folder) as roomy:
        spy = Spy(roomy)
        expected = roomy.generate(prompt, **options).completions
        page_bytes = roomy.info.cache_bytes * PAGE // roomy.info.cache_tokens
    # For each step, how many tokens each of its pages had before it.
    fills = [
        sorted(
            {
                p: min(s.start - PAGE * i, PAGE) for s in b.spans for i, p in enumerate(s.pages)
            }.values()
        )
        for b in spy.batches
    ]
    pages = int(share * max(map(len, fills)))
    # The pages that do not fit must be computed again, and at best they are the emptiest.
    forced = sum(spy.rows) + sum(sum(step[:-pages]) for step in fills)
    with umbel.load(llama_folder, cache_memory=pages * page_bytes) as tight:
        spy = Spy(tight)
        assert tight.generate(prompt, **options).completions == expected
    assert sum(spy.rows) < 1.6 * forced


def test_searches_that_fit_one_at_a_time_run_so(llama_folder):
    prompts, rows = [tiny.random_ids(length, length) for length in (23, 6, 40, 9)], []
    with umbel.load(llama_folder) as roomy:
        page_bytes = roomy.info.cache_bytes * PAGE // roomy.info.cache_tokens
    for pages in 999, 14:
        with umbel.load(llama_folder, cache_memory=pages * page_bytes) as lm:
            spy = Spy(lm)
            lm.beam_search(prompts, width=8, max_tokens=40, never_end=True)
            rows.append(sum(spy.rows))
    assert rows[0] < rows[1] < 1.5 * rows[0]
