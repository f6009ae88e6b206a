import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.support import oracle, reference, tiny
from tests.support.spy import Spy

A, B, END = 70, 71, 72
PROMPT = [9, 8, 7]
# A vocabulary of three tokens.
SMALL = {
    "logit_bias": {token: -math.inf for token in range(tiny.VOCAB) if token not in (A, B, END)},
    "eos_token_id": END,
}


@pytest.fixture(scope="module")
def theirs(llama_folder):
    return oracle.load(llama_folder)


def every_sequence(length):
    ended = [(*s, END) for k in range(length) for s in itertools.product((A, B), repeat=k)]
    return ended + list(itertools.product((A, B), repeat=length))


def sequences(generation):
    return [tuple(oracle.all_tokens(completion)) for completion in generation.completions]


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize(("width", "ends"), [(2, 1), (3, 20), (8, 60)])
def test_against_transformers(shared_model, theirs, width, ends, length_penalty, early_stopping):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping, "max_tokens": 20}
    ids, ends = tiny.random_ids(80, width), list(range(100, 100 + ends))
    oracle.assert_same_beams(shared_model, theirs, ids, width=width, n=width, ends=ends, **options)


@pytest.mark.parametrize(
    "edit", [{"repetition_penalty": 1.7}, {"no_repeat_ngram": 2}, {"min_tokens": 9}]
)
def test_edits_against_transformers(shared_model, theirs, edit):
    options = {"width": 4, "n": 4, "max_tokens": 30, "ends": list(range(100, 120)), **edit}
    plain = oracle.assert_same_beams(shared_model, theirs, tiny.random_ids(200), **options)
    options["eos_token_id"] = options.pop("ends")
    by_row = shared_model.beam_search(tiny.random_ids(200), processors=[lambda _, x: x], **options)
    assert sequences(by_row) == sequences(plain)
    assert [c.score for c in by_row.completions] == pytest.approx(
        [c.score for c in plain.completions]
    )


@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_a_wide_enough_beam_is_exhaustive(shared_model, theirs, penalty):
    def score(tokens):
        rows = oracle.logprobs(theirs, PROMPT + list(tokens))[len(PROMPT) - 1 : -1]
        return rows[range(len(tokens)), tokens].sum() / len(tokens) ** penalty

    expected = sorted(every_sequence(5), key=score, reverse=True)
    width = tiny.VOCAB + 49  # above the vocabulary too
    result = shared_model.beam_search(
        PROMPT, width=width, n=width, max_tokens=5, length_penalty=penalty, **SMALL
    )
    assert sequences(result) == expected
    assert [c.score for c in result.completions] == pytest.approx([*map(score, expected)], abs=1e-3)


def test_stochastic_beams_are_samples_without_replacement(shared_model, theirs):
    def probability(tokens):
        rows = oracle.logprobs(theirs, PROMPT + list(tokens))[len(PROMPT) - 1 : -1, A : END + 1]
        return math.exp(
            reference.log_softmax(rows / 3)[range(len(tokens)), np.array(tokens) - A].sum()
        )

    p, count = {tokens: probability(tokens) for tokens in every_sequence(2)}, 4000
    expected = {(a, b): p[a] * p[b] / (1 - p[a]) for a, b in itertools.permutations(p, 2)}
    results = shared_model.beam_search(
        [PROMPT] * count, n=2, temperature=3, max_tokens=2, seed=0, **SMALL
    )
    seen = Counter(tuple(sequences(result)) for result in results)
    assert set(seen) <= set(expected)
    wanted = [share * count for share in expected.values()]
    assert min(wanted) > 5  # as the test needs
    assert chisquare([seen[pair] for pair in expected], wanted).pvalue > 1e-3


def test_stochastic_beams_are_distinct_and_more_of_them_extend_fewer(shared_model):
    options = {"width": 99, "temperature": 0.7, "max_tokens": 4, "seed": 1, **SMALL}
    everything = sequences(shared_model.beam_search(PROMPT, n=99, **options))
    assert sorted(everything) == sorted(every_sequence(4))
    for n in 1, 2, 9:
        assert sequences(shared_model.beam_search(PROMPT, n=n, **options)) == everything[:n]


@pytest.mark.parametrize(("groups", "size"), [(2, 3), (4, 1)])
def test_diverse_beams_follow_the_papers_algorithm(shared_model, theirs, groups, size):
    beams = [[((), 0.0)] for _ in range(groups)]
    for _ in range(5):
        taken = np.zeros(tiny.VOCAB)
        for index, group in enumerate(beams):
            rows = [
                oracle.logprobs(theirs, [*PROMPT, *s])[-1] + value - 0.8 * taken
                for s, value in group
            ]
            best = [divmod(int(i), tiny.VOCAB) for i in np.argsort(-np.ravel(rows))[:size]]
            beams[index] = [((*group[i][0], token), rows[i][token]) for i, token in best]
            np.add.at(taken, [token for _, token in best], 1)
    expected = dict(sorted(itertools.chain(*beams), key=lambda beam: beam[1]))
    width = groups * size
    options = {"width": width, "n": width, "max_tokens": 6, "ignore_eos": True}
    result = shared_model.beam_search(
        PROMPT, groups=groups, diversity=0.8, **options | {"max_tokens": 5}
    )
    found = {tuple(c.tokens): c.score * 5 for c in result.completions}
    assert found == pytest.approx(expected, abs=1e-3)


def test_diversity_acts_on_the_last_token_too(shared_model):
    options = {"width": 4, "n": 4, "groups": 4, "diversity": 100, "max_tokens": 1}
    assert len(set(sequences(shared_model.beam_search(PROMPT, **options)))) == 4


METHODS = [{}, {"groups": 2, "diversity": 1.0}, {"temperature": 1.0}]


@pytest.mark.parametrize("method", METHODS)
def test_each_beam_ends_at_its_own_stop_string(shared_model, method):
    result = shared_model.beam_search(
        "Once", width=6, n=6, stop=["e", "n"], length_penalty=0, seed=0, never_end=True, **method
    )
    assert len({len(completion.tokens) for completion in result.completions}) > 1
    for completion in result.completions:
        whole = shared_model.tokenizer.decode(completion.tokens, skip_special=True)
        assert whole.startswith(completion.text + completion.stop_string)
        assert not {"e", "n"} & set(completion.text)


@pytest.mark.parametrize("method", METHODS)
def test_logprobs_are_raw_and_events_draw_the_tree(shared_model, method, same):
    options = {
        "width": 4,
        "n": 3,
        "max_tokens": 9,
        "repetition_penalty": 2,
        "top_logprobs": 2,
        "seed": 0,
    }
    stream = shared_model.stream(PROMPT, **options, **method)
    paths, finals = {None: []}, []
    for event in stream:
        assert event.branch not in paths
        paths[event.branch] = paths[event.parent] + event.tokens
        finals += [event] if event.index is not None else []
    completions = stream.result().completions
    assert [(e.index, e.text, e.finish_reason) for e in finals] == [
        (index, c.text, c.finish_reason) for index, c in enumerate(completions)
    ]
    scored = shared_model.score(PROMPT, [c.tokens for c in completions], top_logprobs=2)
    for beam, given in zip(completions, scored.completions, strict=True):
        assert list(paths.values()).count(beam.tokens) >= 2  # as it grew, and whole at the end
        assert (beam.logprobs, beam.top_logprobs) == same((given.logprobs, given.top_logprobs))


@pytest.mark.parametrize("method", METHODS)
def test_nothing_to_generate(shared_model, method):
    (completion,) = shared_model.beam_search(PROMPT, max_tokens=0, **method).completions
    assert (completion.tokens, completion.score, completion.finish_reason) == ([], 0, "length")


def test_a_wide_beam_shares_the_prompts_pages_and_computes_each_token_once(lm):
    spy = Spy(lm)
    lm.beam_search(tiny.random_ids(256), width=256, max_tokens=8, ignore_eos=True)
    assert spy.rows == [256] * 8
    pages = {page for span in spy.batches[-1].spans for page in span.pages}
    assert len(pages) == 256 // spy.limits.page_size + 256
    assert spy.settled_pages().held == 0
