"""The choice of tokens on a device, against its NumPy definition."""

import math

import numpy as np
import pytest
import torch

from tests.backends.test_choose import ROWS, SETTINGS
from tests.support import reference
from tests.support.gpus import DEVICES
from umbel.backends.pytorch.logits import TorchLogits
from umbel.decoding.randomness import noise_key
from umbel.protocols import Draw, Query


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=DEVICES)
def read(request):
    def read(row, queries):
        rows = torch.tensor(np.float32([np.zeros(len(row)), row]), device=request.param)
        return TorchLogits(rows).read([(1, query) for query in queries])

    return read


def tokens(read, row, draws):
    return [reading.token for reading in read(row, [Query(0, draw) for draw in draws])]


@pytest.mark.parametrize("size", [1, 2, 67, 1003, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_draws_equal_the_definition(read, rng, size, shape):
    row = np.float32(ROWS[shape](rng, size))
    keys = range(2 if size > 2000 else 12)
    draws = [Draw(noise_key(key, 0, 0), **settings) for settings in SETTINGS for key in keys]
    assert tokens(read, row, draws) == [reference.choose(row, draw) for draw in draws]


def test_edits_equal_the_definition_and_leave_logprobs_raw(read, rng):
    row = np.float32(rng.normal(size=203) * 2)
    draws = [
        Draw(
            noise_key(key, 0, 0),
            **SETTINGS[key % len(SETTINGS)],
            penalised=rng.integers(0, 203, key % 7 * 30).tolist(),
            penalty=1 + key / 100,
            bias=[(int(row.argmax()), -math.inf), (key, 1.5), (key, 1.0)][key % 5 :],
            allowed=rng.bytes(26) if key % 3 else None,
        )
        for key in range(200)
    ]
    readings = read(row, [Query(0, draw) for draw in draws])
    expected = [reference.choose(row, draw) for draw in draws]
    assert [reading.token for reading in readings] == expected
    raw = reference.log_softmax(row)[expected]
    assert [reading.logprob for reading in readings] == pytest.approx(raw, abs=1e-5)


@pytest.mark.parametrize("shape", ["peaked", "tied", "mostly banned"])
def test_rankings_alternatives_and_targets(read, rng, shape):
    row, counts = np.float32(ROWS[shape](rng, 1003)), [1, 5, 6, 200, 1003]
    draw = Draw(penalised=range(99), penalty=1.7, bias=[(100, 9.0)], allowed=rng.bytes(126))
    raw = reference.log_softmax(row)
    values = reference.edited(raw, draw)
    queries = [Query(0, draw, ranked=count, top=count) for count in counts]
    *readings, scored = read(row, [*queries, Query(0, target=50, keep_row=True)])
    for count, reading in zip(counts, readings, strict=True):
        best = [t for t in np.argsort(-values, kind="stable")[:count] if values[t] > -np.inf]
        likeliest = np.argsort(-row, kind="stable")[:count]
        np.testing.assert_allclose(
            reading.ranked, [(t, values[t], raw[t]) for t in best], atol=1e-5
        )
        np.testing.assert_allclose(reading.top, [(t, raw[t]) for t in likeliest], atol=1e-5)
    assert (scored.token, scored.logprob) == (50, pytest.approx(raw[50], abs=1e-5))
    assert np.array_equal(scored.row, row)


def test_extremes(read, rng):
    row = np.float32(rng.normal(size=999))
    cold = [Draw(key, t) for key in range(9) for t in (1e-8, 1e-40, 5e-324)]
    assert set(tokens(read, row, cold)) == {row.argmax()}
    hot = [Draw(key, 1e300, bias=[(0, -math.inf)]) for key in range(100)]
    assert set(tokens(read, [50, 0, -50], hot)) == {1, 2}
    bias = [(0, 3e38), (0, 3e38), (1, math.inf), (1, -math.inf)]
    assert tokens(read, np.zeros(3), [Draw(1, t, bias=bias) for t in (0, 1)]) == [0, 0]
    banned = [Draw(0, t, k, allowed=bytes(2)) for t in (0, 1) for k in (0, 2)]
    assert tokens(read, np.zeros(9), banned) == [None] * 4


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_broken_row_is_reported(read, bad):
    row = np.zeros(99)
    row[50] = bad
    for reading in read(row, [Query(0, Draw(0, 1.0, 5), top=3), Query(0, Draw(), ranked=2)]):
        assert (reading.token, list(reading.ranked)) == (None, [])
        assert not math.isfinite(reading.log_normaliser)


def test_all_answers_come_back_in_one_small_transfer(read, rng, monkeypatch):
    sizes, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: sizes.append(t.numel()) or to_host(t))
    queries = [Query(0, Draw(1, **settings), top=2) for settings in SETTINGS]
    read(rng.normal(size=50257), [*queries, Query(0, Draw(), ranked=8)])
    assert len(sizes) == 1
    assert sizes[0] < 100 * len(queries)
