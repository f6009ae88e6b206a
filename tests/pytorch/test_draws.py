"""The choice of tokens on a device, against its NumPy definition."""

import math

import numpy as np
import pytest
import torch

from tests.backends.test_sampler import HUGE, ROWS, SETTINGS, with_edits
from tests.support import reference
from tests.support.batches import asking, results_of
from tests.support.gpus import DEVICES
from umbel.backends.pytorch.logits import TorchLogits
from umbel.decoding.randomness import sample_seed
from umbel.protocols import NO_TOKEN


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=DEVICES)
def read(request):
    def read(row, requests):
        rows = torch.tensor(np.float32([np.zeros(len(row)), row]), device=request.param)
        return results_of(TorchLogits(rows), requests, [1] * len(requests))

    return read


def tokens(read, row, draws):
    return [result.token for result in read(row, draws)]


@pytest.mark.parametrize("size", [1, 2, 67, 1003, 50257])
@pytest.mark.parametrize("shape", ROWS)
def test_draws_equal_the_definition(read, rng, size, shape):
    row = np.float32(ROWS[shape](rng, size))
    keys = range(2 if size > 2000 else 12)
    draws = [asking(sample_seed(key, 0), key, **settings) for settings in SETTINGS for key in keys]
    assert tokens(read, row, draws) == [reference.choose(row, draw) for draw in draws]


def test_edits_equal_the_definition_and_leave_logprobs_raw(read, rng):
    row = np.float32(rng.normal(size=203) * 2)
    draws = [with_edits(rng, row, key) for key in range(200)]
    results = read(row, draws)
    expected = [reference.choose(row, draw) for draw in draws]
    assert [result.token for result in results] == expected
    raw = reference.log_softmax(row)[expected]
    assert [result.logprob for result in results] == pytest.approx(raw, abs=1e-5)


@pytest.mark.parametrize("shape", ["peaked", "tied", "mostly banned"])
def test_rankings_alternatives_and_targets(read, rng, shape):
    row, counts = np.float32(ROWS[shape](rng, 1003)), [1, 5, 6, 200, 1003]
    edits = {"repetition_penalty": 1.7, "logit_bias": {100: 9.0}, "mask": rng.bytes(126)}
    requests = [asking(prompt=range(99), candidates=n, top_logprobs=n, **edits) for n in counts]
    raw = reference.log_softmax(row)
    values = reference.edited(raw, requests[0])
    *results, scored = read(row, [*requests, asking(target=50, keep_row=True)])
    for count, result in zip(counts, results, strict=True):
        best = [t for t in np.argsort(-values, kind="stable")[:count] if values[t] > -np.inf]
        likeliest = np.argsort(-row, kind="stable")[:count]
        np.testing.assert_allclose(
            result.candidates, [(t, values[t], raw[t]) for t in best], atol=1e-5
        )
        np.testing.assert_allclose(result.top, [(t, raw[t]) for t in likeliest], atol=1e-5)
    assert (scored.token, scored.logprob) == (50, pytest.approx(raw[50], abs=1e-5))
    assert np.array_equal(scored.row, row)


def test_extremes(read, rng):
    row = np.float32(rng.normal(size=999))
    cold = [asking(key, temperature=t) for key in range(9) for t in (1e-8, 1e-40, 5e-324)]
    assert set(tokens(read, row, cold)) == {row.argmax()}
    hot = [asking(key, temperature=1e300, banned=[0]) for key in range(100)]
    assert set(tokens(read, [50, 0, -50], hot)) == {1, 2}
    assert tokens(read, [3e38, 0, 0], HUGE) == [0, 0]
    banned = [asking(temperature=t, top_k=k, mask=bytes(2)) for t in (0, 1) for k in (0, 2)]
    assert tokens(read, np.zeros(9), banned) == [NO_TOKEN] * 4


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_broken_row_is_reported(read, bad):
    row = np.zeros(99)
    row[50] = bad
    for result in read(
        row, [asking(temperature=1.0, top_k=5, top_logprobs=3), asking(candidates=2)]
    ):
        assert (result.token, list(result.candidates)) == (NO_TOKEN, [])
        assert not math.isfinite(result.log_normaliser)


def test_all_answers_come_back_in_one_small_transfer(read, rng, monkeypatch):
    sizes, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: sizes.append(t.numel()) or to_host(t))
    requests = [asking(1, **settings, top_logprobs=2) for settings in SETTINGS]
    read(rng.normal(size=50257), [*requests, asking(candidates=8)])
    assert len(sizes) == 1
    assert sizes[0] < 100 * len(requests)
