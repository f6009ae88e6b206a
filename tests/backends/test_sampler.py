"""The batched choice of tokens against its NumPy definition, and against the distribution."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.support import reference
from tests.support.batches import asking, results_of
from umbel.backends.native import _kernels
from umbel.backends.native.runner import NativeLogits
from umbel.decoding.randomness import sample_seed
from umbel.protocols import NO_TOKEN


def read(isa, row, requests):
    logits = NativeLogits(_kernels.Cpu(isa, 2), len(row))
    logits.make_room(1)
    logits.rows[0] = np.nan
    logits.rows[0, : len(row)] = row
    return results_of(logits, requests)


def tokens(isa, row, requests):
    return [result.token for result in read(isa, row, requests)]


def with_edits(rng, row, key):
    """Each kind of edit, in all combinations over the keys."""
    ids = [rng.integers(0, len(row), key % count * 30).tolist() for count in (7, 4)]  # with repeats
    return asking(
        sample_seed(key, 0),
        key,
        **SETTINGS[key % len(SETTINGS)],
        prompt=ids[0],
        output=Counter([key, *ids[1]]),
        repetition_penalty=1 + key % 9 / 4,
        presence_penalty=key % 2 * 0.7,
        frequency_penalty=key % 3 * -0.3,
        logit_bias={key: 1.5, 0: -math.inf} if key % 5 else {},
        banned=[int(row.argmax()), 0] * (key % 11 > 2),
        allowed=rng.bytes(26) if key % 13 > 8 else None,
        mask=rng.bytes(26) if key % 17 > 8 else None,
    )


ROWS = {
    "peaked": lambda rng, size: rng.normal(size=size) * 4,
    "broad": lambda rng, size: rng.normal(size=size) / 2,
    "tied": lambda rng, size: rng.integers(-2, 3, size),
    "flat": lambda rng, size: np.zeros(size),
    "ascending": lambda rng, size: np.linspace(-9, 9, size),
    "mostly banned": lambda rng, size: np.where(
        np.arange(size) % 50, -np.inf, rng.normal(size=size)
    ),
}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.3, "top_k": 1},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.913},
    {"temperature": 1.7, "top_p": 0.313},
    {"temperature": 1, "top_p": 1e-9},
    {"temperature": 1, "top_p": 0.9537, "min_p": 0.1},
    {"temperature": 1, "top_k": 1000, "min_p": 0.01},
]
HUGE = [asking(1, temperature=t, logit_bias={0: 3e38, 1: math.inf}, banned=[1]) for t in (0, 1)]


@pytest.mark.parametrize("size", [1, 2, 67, 1003, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_draws_equal_the_definition(isa, rng, size, shape):
    row = np.float32(ROWS[shape](rng, size))
    keys = range(2 if size > 2000 else 12)
    draws = [asking(sample_seed(key, 0), key, **settings) for settings in SETTINGS for key in keys]
    assert tokens(isa, row, draws) == [reference.choose(row, draw) for draw in draws]


def test_edits_equal_the_definition_and_leave_logprobs_raw(isa, rng):
    row = np.float32(rng.normal(size=203) * 2)
    draws = [with_edits(rng, row, key) for key in range(200)]
    results = read(isa, row, draws)
    expected = [reference.choose(row, draw) for draw in draws]
    assert [result.token for result in results] == expected
    raw = reference.log_softmax(row)[expected]
    assert [result.logprob for result in results] == pytest.approx(raw, abs=1e-6)


@pytest.mark.parametrize("count", [1, 30, 203])
def test_ranking_edits_the_logprobs_and_leaves_out_the_banned(isa, rng, count):
    row = np.float32(rng.normal(size=203) * 2)
    edits = {"repetition_penalty": 1.7, "logit_bias": {100: 9.0}, "mask": rng.bytes(26)}
    draw = asking(prompt=range(99), candidates=count, **edits)
    (result,) = read(isa, row, [draw])
    raw = reference.log_softmax(row)
    values = reference.edited(raw, draw)
    order = [token for token in np.argsort(-values)[:count] if values[token] > -np.inf]
    expected = [(token, values[token], raw[token]) for token in order]
    np.testing.assert_allclose(result.candidates, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("top", [1, 5, 200, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_likeliest_tokens_and_targets(isa, rng, top, shape):
    row = np.float32(ROWS[shape](rng, 50257))
    (result,) = read(isa, row, [asking(target=50, top_logprobs=top, keep_row=True)])
    order, logprobs = np.argsort(-row, kind="stable")[:top], reference.log_softmax(row)
    assert [token for token, _ in result.top] == order.tolist()
    np.testing.assert_allclose([p for _, p in result.top], logprobs[order], rtol=0, atol=1e-6)
    assert (result.token, result.logprob) == (50, pytest.approx(logprobs[50], abs=1e-6))
    assert np.array_equal(result.row, row)


@pytest.mark.parametrize("varying", ["seed", "sample", "step"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 9}, {"top_p": 0.7}, {"min_p": 0.2}])
def test_draws_follow_the_distribution(rng, varying, settings):
    row, count = np.float32(rng.normal(size=40)), 30000
    place = {"seed": 0, "sample": 0, "step": 0}
    places = ((place | {varying: i}).values() for i in range(count))
    request = asking(temperature=0.8, **settings)
    draws = [request._replace(seed=sample_seed(a, b), step=step) for a, b, step in places]
    drawn = tokens(_kernels.instruction_sets()[0], row, draws)
    seen, p = np.bincount(drawn, minlength=40), reference.distribution(row, draws[0])
    assert seen[p == 0].sum() == 0
    assert chisquare(seen[p > 0], count * p[p > 0]).pvalue > 1e-3


def test_neighbouring_draws_are_independent():
    places = [(sample_seed(7, sample), step) for sample in range(150) for step in range(150)]
    draws = [asking(*place, temperature=1.0) for place in places]
    grid = np.reshape(tokens("portable", np.zeros(6), draws), (150, 150))
    for a, b in (grid[::2], grid[1::2]), (grid[:, ::2], grid[:, 1::2]):
        assert chisquare(np.bincount((a * 6 + b).ravel())).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [1e-8, 1e-40, 5e-324])
def test_a_tiny_temperature_is_greedy(isa, rng, temperature):
    row = np.float32(rng.normal(size=999))
    assert set(tokens(isa, row, [asking(key, temperature=temperature) for key in range(50)])) == {
        row.argmax()
    }


def test_a_huge_temperature_keeps_bans(isa):
    draws = [asking(key, temperature=1e300, banned=[0]) for key in range(100)]
    assert set(tokens(isa, np.float32([50, 0, -50]), draws)) == {1, 2}


def test_huge_edits_do_not_overflow(isa):
    assert tokens(isa, np.float32([3e38, 0, 0]), HUGE) == [0, 0]


def test_with_every_token_banned_there_is_no_draw(isa):
    draws = [asking(temperature=t, mask=bytes(2)) for t in (0, 1)]
    assert tokens(isa, np.zeros(9), draws) == [NO_TOKEN] * 2


def test_params_are_registered_once_and_forgotten_with_their_request(monkeypatch):
    made, register = [], _kernels.NativeParams
    monkeypatch.setattr(
        _kernels, "NativeParams", lambda *a, **k: made.append(1) or register(*a, **k)
    )
    logits, request = NativeLogits(_kernels.Cpu("portable", 1), 9), asking()
    logits.make_room(1)
    for _ in range(3):
        results_of(logits, [request, request])
    del request
    assert (len(made), len(logits._registered)) == (1, 0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("index", [0, 50, 98])
def test_a_broken_row_is_reported(isa, bad, index):
    row = np.zeros(99)
    row[index] = bad
    (result,) = read(isa, row, [asking(temperature=1.0, top_k=5, top_logprobs=3)])
    assert result.token == NO_TOKEN
    assert not math.isfinite(result.log_normaliser)
