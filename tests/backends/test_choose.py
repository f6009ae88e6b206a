"""The batched choice of tokens against its NumPy definition, and against the distribution."""

import math

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.support import reference
from umbel.backends.native import _kernels
from umbel.backends.native.logits import NativeLogits
from umbel.decoding.randomness import noise_key
from umbel.protocols import Draw, Query


def read(isa, row, queries):
    padded = np.full((1, len(row) + 5), np.nan, np.float32)
    padded[0, : len(row)] = row
    return NativeLogits(_kernels.Cpu(isa, 2), padded, len(row)).read([(0, q) for q in queries])


def tokens(isa, row, draws):
    return [reading.token for reading in read(isa, row, [Query(0, draw) for draw in draws])]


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


@pytest.mark.parametrize("size", [1, 2, 67, 1003, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_draws_equal_the_definition(isa, rng, size, shape):
    row = np.float32(ROWS[shape](rng, size))
    keys = range(2 if size > 2000 else 12)
    draws = [Draw(noise_key(key, 0, 0), **settings) for settings in SETTINGS for key in keys]
    assert tokens(isa, row, draws) == [reference.choose(row, draw) for draw in draws]


def test_edits_equal_the_definition_and_leave_logprobs_raw(isa, rng):
    row = np.float32(rng.normal(size=203) * 2)
    draws = [
        Draw(
            noise_key(key, 0, 0),
            **SETTINGS[key % len(SETTINGS)],
            penalised=rng.integers(0, 203, 150).tolist(),  # with repeats
            penalty=1.7,
            bias=[(int(row.argmax()), -math.inf), (key, 1.5), (key, 1.0)],
            allowed=rng.bytes(26) if key % 3 else None,
        )
        for key in range(200)
    ]
    readings = read(isa, row, [Query(0, draw) for draw in draws])
    expected = [reference.choose(row, draw) for draw in draws]
    assert [reading.token for reading in readings] == expected
    raw = reference.log_softmax(row)[expected]
    assert [reading.logprob for reading in readings] == pytest.approx(raw, abs=1e-6)


@pytest.mark.parametrize("count", [1, 30, 203])
def test_ranking_edits_the_logprobs_and_leaves_out_the_banned(isa, rng, count):
    row = np.float32(rng.normal(size=203) * 2)
    draw = Draw(penalised=range(99), penalty=1.7, bias=[(100, 9.0)], allowed=rng.bytes(26))
    (reading,) = read(isa, row, [Query(0, draw, ranked=count)])
    raw = reference.log_softmax(row)
    values = reference.edited(raw, draw)
    order = [token for token in np.argsort(-values)[:count] if values[token] > -np.inf]
    expected = [(token, values[token], raw[token]) for token in order]
    np.testing.assert_allclose(reading.ranked, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("top", [1, 5, 200, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_likeliest_tokens_and_targets(isa, rng, top, shape):
    row = np.float32(ROWS[shape](rng, 50257))
    (reading,) = read(isa, row, [Query(0, target=50, top=top, keep_row=True)])
    order, logprobs = np.argsort(-row, kind="stable")[:top], reference.log_softmax(row)
    assert [token for token, _ in reading.top] == order.tolist()
    np.testing.assert_allclose([p for _, p in reading.top], logprobs[order], rtol=0, atol=1e-6)
    assert (reading.token, reading.logprob) == (50, pytest.approx(logprobs[50], abs=1e-6))
    assert np.array_equal(reading.row, row)


@pytest.mark.parametrize("varying", ["seed", "sample", "step"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 9}, {"top_p": 0.7}, {"min_p": 0.2}])
def test_draws_follow_the_distribution(rng, varying, settings):
    row, count = np.float32(rng.normal(size=40)), 30000
    place = {"seed": 0, "sample": 0, "step": 0}
    draws = [Draw(noise_key(**place | {varying: i}), 0.8, **settings) for i in range(count)]
    drawn = tokens(_kernels.instruction_sets()[0], row, draws)
    seen, p = np.bincount(drawn, minlength=40), reference.distribution(row, draws[0])
    assert seen[p == 0].sum() == 0
    assert chisquare(seen[p > 0], count * p[p > 0]).pvalue > 1e-3


def test_neighbouring_draws_are_independent():
    places = [(7, sample, step) for sample in range(150) for step in range(150)]
    draws = [Draw(noise_key(*place), 1.0) for place in places]
    grid = np.reshape(tokens("portable", np.zeros(6), draws), (150, 150))
    for a, b in (grid[::2], grid[1::2]), (grid[:, ::2], grid[:, 1::2]):
        assert chisquare(np.bincount((a * 6 + b).ravel())).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [1e-8, 1e-40, 5e-324])
def test_a_tiny_temperature_is_greedy(isa, rng, temperature):
    row = np.float32(rng.normal(size=999))
    assert set(tokens(isa, row, [Draw(key, temperature) for key in range(50)])) == {row.argmax()}


def test_a_huge_temperature_keeps_bans(isa):
    draws = [Draw(key, 1e300, bias=[(0, -math.inf)]) for key in range(100)]
    assert set(tokens(isa, np.float32([50, 0, -50]), draws)) == {1, 2}


def test_huge_edits_do_not_overflow(isa):
    bias = [(0, 3e38), (0, 3e38), (1, math.inf), (1, -math.inf)]
    assert tokens(isa, np.zeros(3), [Draw(1, t, bias=bias) for t in (0, 1)]) == [0, 0]


def test_with_every_token_banned_there_is_no_draw(isa):
    assert tokens(isa, np.zeros(9), [Draw(0, t, allowed=bytes(2)) for t in (0, 1)]) == [None, None]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("index", [0, 50, 98])
def test_a_broken_row_is_reported(isa, bad, index):
    row = np.zeros(99)
    row[index] = bad
    (reading,) = read(isa, row, [Query(0, Draw(0, 1.0, 5), top=3)])
    assert reading.token is None
    assert not math.isfinite(reading.log_normaliser)
