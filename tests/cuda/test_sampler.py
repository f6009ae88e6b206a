"""The kernels' choice of tokens against the native sampler's."""

import gc
import math
from array import array
from collections import Counter

import numpy as np
import pytest
import torch

from tests.backends.test_sampler import HUGE, ROWS, SETTINGS, read, with_edits
from tests.support.batches import asking, results_of
from tests.support.no_card import SHARED_BYTES, variants_for
from umbel.backends.cuda import sampler
from umbel.backends.cuda.kernels import sampling
from umbel.backends.cuda.sampler import CudaLogits
from umbel.backends.cuda.sampler_check import sampler_fault
from umbel.decoding.randomness import sample_seed
from umbel.protocols import NO_TOKEN, Edits, SamplingBatch


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def logits_of(rows, device):
    """With NaN between the rows, which start at odd addresses."""
    rows = np.float32(rows)
    padded = torch.full((len(rows), rows.shape[1] + 3), math.nan, device=device)
    padded[:, 1:-2] = torch.from_numpy(rows)
    return CudaLogits(padded[:, 1:-2])


def agreed(row, requests, device):
    """The results, once they are found to be the native sampler's."""
    row = np.float32(row)
    ours = results_of(logits_of([row * np.nan, row], device), requests, [1] * len(requests))
    theirs = read("portable", row, requests)
    assert [each.token for each in ours] == [each.token for each in theirs]
    for got, wanted in zip(ours, theirs, strict=True):
        assert math.isfinite(got.log_normaliser) == math.isfinite(wanted.log_normaliser)
        fields = ["logprob", "top", "candidates"]
        for field in fields + ["log_normaliser"] * math.isfinite(wanted.log_normaliser):
            a, b = getattr(got, field), getattr(wanted, field)
            np.testing.assert_allclose(a, b, rtol=2e-7, atol=4e-6, err_msg=field)
        np.testing.assert_array_equal(got.row, wanted.row)
    return ours


def sizes(device, small):
    """A card also has time for real vocabularies."""
    return [small, 50257, 128256, 262144] if device.type == "cuda" else [small]


def keys(device, few):
    return range(200 if device.type == "cuda" else few)


@pytest.mark.parametrize("shape", ROWS)
def test_draws(device, rng, shape):
    for size in sizes(device, 2115):
        places = [(i + 8 * key, s) for i, s in enumerate(SETTINGS) for key in keys(device, 1)[:8]]
        draws = [asking(sample_seed(key, 0), key, **settings) for key, settings in places]
        agreed(ROWS[shape](rng, size), draws, device)


def test_a_winner_that_a_filter_drops_is_replaced(device, rng):
    row = rng.normal(size=2115)
    filters = [{}, {"top_k": 3}, {"top_p": 0.02}, {"min_p": 0.5}, {"top_k": 90, "top_p": 0.1}]
    for key in keys(device, 1):
        draws = [asking(sample_seed(key, 0), temperature=1.0, **each) for each in filters]
        free, *filtered = (result.token for result in agreed(row, draws, device))
        assert key > 0 or free not in filtered


def test_a_row_of_many_tiles(device, rng):
    row = np.round(rng.normal(size=66001) * 8) / 8
    row[-1] = 9
    requests = [asking(5, temperature=9.0, top_p=0.2), asking(candidates=1100, banned=[66000])]
    agreed(row, requests, device)


def test_edits(device, rng):
    row = np.float32(rng.normal(size=203) * 2)
    agreed(row, [with_edits(rng, row, key * 37 % 200) for key in keys(device, 10)], device)


@pytest.mark.parametrize("own_mask", [False, True])
def test_every_edit_reaches_every_block(device, rng, own_mask):
    """A list of the whole vocabulary shows each token's value."""
    for size in sizes(device, 2115)[:2]:
        some = [rng.permutation(size)[:1030].tolist() for _ in range(4)]
        request = asking(
            candidates=size,
            prompt=some[0] * 2,
            output=Counter(some[1] + some[1][:99]),
            logit_bias=dict(zip(some[2], [-math.inf, *rng.normal(size=1029)], strict=True)),
            banned=some[3][:20] * 52 + [size - 1],
            repetition_penalty=1.3,
            presence_penalty=0.7,
            frequency_penalty=-0.3,
            allowed=rng.bytes(-(-size // 8)),
            mask=rng.bytes(size // 8 + 9) if own_mask else None,
        )
        row = np.float32(rng.normal(size=size) * 2)
        (got,) = results_of(logits_of([row], device), [request])
        (wanted,) = read("portable", row, [request])
        # By id, since among so many, rounding may swap two neighbours.
        np.testing.assert_allclose(sorted(got.candidates), sorted(wanted.candidates), atol=1e-5)
        assert np.all(np.diff([value for _, value, _ in got.candidates]) <= 0)


@pytest.mark.parametrize("shape", ["peaked", "tied", "mostly banned"])
def test_lists_targets_and_kept_rows(device, rng, shape):
    for size in sizes(device, 2115):
        requests = [
            asking(candidates=7, top_logprobs=60, logit_bias={100: 9.5}),
            asking(candidates=60),
            asking(target=50, top_logprobs=1, candidates=3),
            asking(target=size - 1, keep_row=True),
            asking(keep_row=True, temperature=1.0),
        ]
        agreed(ROWS[shape](rng, size), requests, device)


def test_an_unedited_list_keeps_an_order_that_its_logprobs_round_away(device):
    (result,) = agreed([1e-9, -0.0, 2e-9, 0.0, -1e-9], [asking(candidates=3)], device)
    assert [token for token, _, _ in result.candidates] == [2, 0, 1]


def test_extremes(device, rng):
    agreed([3], [asking(temperature=1.0, top_p=0.5, top_logprobs=1)], device)
    cold = [asking(1, temperature=t, top_p=p) for t, p in ((1e-40, 1), (5e-324, 1e-300))]
    hot = [asking(key, temperature=1e300, banned=[0]) for key in range(3)]
    agreed([50, 0, -50], [*cold, *hot, asking(temperature=9.0, min_p=1.0)], device)
    agreed([3e38, 0, -3e38], [*HUGE, asking(repetition_penalty=1e-9, prompt=[0, 2])], device)
    kinds = {}, {"temperature": 1}, {"temperature": 1, "top_k": 2}, {"candidates": 2}
    for result in agreed(np.zeros(9), [asking(mask=bytes(2), **kind) for kind in kinds], device):
        assert (result.token, list(result.candidates)) == (NO_TOKEN, [])


@pytest.mark.parametrize(
    ("place", "bad"), [(2050, math.nan), (0, math.inf), (slice(None), -math.inf)]
)
def test_a_broken_row_is_reported(device, place, bad):
    row = np.zeros(2051)
    row[place] = bad
    requests = [asking(temperature=1.0, top_p=0.5, top_logprobs=3), asking(target=1)]
    assert not math.isfinite(agreed(row, requests, device)[0].log_normaliser)


def mixed_requests(rng, size):
    mask = rng.bytes(size // 8 + 1)
    return [
        asking(2, temperature=1.0, top_p=0.4, output={7: 2}, frequency_penalty=0.5, mask=mask),
        asking(keep_row=True),
        asking(candidates=5, prompt=range(size // 2), repetition_penalty=1.5, banned=[3]),
        asking(3, temperature=0.7, top_k=9, top_logprobs=2, allowed=mask),
    ]


def test_a_rows_bits_are_its_own(device, rng, monkeypatch):
    for size in sizes(device, 2115):
        rows, requests = rng.normal(size=(4, size)) * 3, mixed_requests(rng, size)
        alone = [
            results_of(CudaLogits(torch.tensor(np.float32([row]), device=device)), [request])[0]
            for row, request in zip(rows, requests, strict=True)
        ]
        order = [3, 1, 0, 2] * (70 if device.type == "cuda" else 1)
        crowd = [requests[i] for i in order]
        together = results_of(logits_of(rows, device), crowd, order)
        with monkeypatch.context() as patch:  # two jobs at a time, and a row alone in its copy
            patch.setattr(sampling, "_ELEMENTS", 2 * (size + 2047))
            patch.setattr(sampler, "_ANSWER_WORDS", size)
            logits = logits_of(rows, device)
            in_parts = results_of(logits, crowd, order)
        assert (len(logits._chooser._work[0]), len(logits._rounds) > 1) == (2, True)
        for results in together, in_parts:
            np.testing.assert_equal(results, [alone[i] for i in order])


def test_a_step_is_three_launches_on_jobs_that_were_sent_ahead(launches, rng, monkeypatch):
    logits, requests = logits_of(rng.normal(size=(1, 2115)), "cpu"), mixed_requests(rng, 2115)
    expected = results_of(logits, requests)
    batch = SamplingBatch([0] * 4, *list(zip(*requests, strict=True))[1:])
    logits.jobs = torch.from_numpy(logits.pack(batch))
    monkeypatch.delattr(sampler, "upload")
    np.testing.assert_equal(list(zip(*logits.sample(batch), strict=True)), expected)
    assert launches == ["summarise", "edit", "choose"] * 2
    assert logits.jobs.nbytes < 1000


def test_the_tables_of_ended_requests_make_way(device, monkeypatch):
    monkeypatch.setattr(sampler, "_TABLE_WORDS", 200)
    logits, lasting = logits_of([np.zeros(99)], device), asking(logit_bias={98: 1.0})
    for token in range(4):
        passing = asking(logit_bias={token: 1.0}, prompt=range(9 if token == 0 else 60))
        assert [each.token for each in results_of(logits, [passing, lasting])] == [token, 98]
    del passing
    gc.collect()
    assert (len(logits._registered), len(logits._tables)) == (1, 400)


@pytest.mark.parametrize(
    ("request_", "row", "words"),
    [
        (asking(), 1, "outside the logits"),
        (asking(), -1, "outside the logits"),
        (asking(target=9), 0, "unknown token"),
        (asking(banned=[-1]), 0, "unknown token"),
        (asking(logit_bias={9: 1.0}), 0, "unknown token"),
        (asking(allowed=b"1"), 0, "mask is short"),
        (asking(mask=b"1"), 0, "mask is short"),
        (asking(candidates=10), 0, "outside the vocabulary"),
        (asking(presence_penalty=1)._replace(edits=Edits(array("i", [1]))), 0, "needs a count"),
    ],
)
def test_what_would_read_out_of_bounds_is_refused(launches, request_, row, words):
    with pytest.raises(ValueError, match=words):
        results_of(logits_of([np.zeros(9)], "cpu"), [request_], [row])
    assert not launches


def test_the_check_at_load_passes(device):
    for size in sizes(device, 301):
        assert sampler_fault(size, device) is None


@pytest.mark.parametrize(
    ("name", "wrong", "words"),
    [("SEED", sampling.STEP, "a plain draw"), ("PRESENCE", sampling.FREQUENCY, "candidates")],
)
def test_the_check_at_load_finds_a_wrong_kernel(launches, monkeypatch, name, wrong, words):
    monkeypatch.setattr(sampling, name, wrong)
    assert words in sampler_fault(301, torch.device("cpu"))


@pytest.mark.parametrize(("card", "size"), [(80, 50257), (89, 262144), (90, 128256)])
def test_one_variant_of_each_kernel_compiles_with_no_spills(card, size):
    jobs, tables, answers = (
        torch.empty(1, dtype=t, device="meta") for t in (torch.int64, torch.int32, torch.float32)
    )
    with variants_for(card) as variants:
        for count, stride in (1, size), (400, size + 1):
            logits = torch.empty(count, stride, device="meta")[:, :size]
            sampling.Chooser(size).run(count, jobs, logits, tables, answers)
    assert [variant.name for variant in variants] == ["summarise", "edit", "choose"]
    for kernel in (variant.compile() for variant in variants):
        assert kernel.spilled_bytes == 0
        assert kernel.shared_bytes <= SHARED_BYTES[card]
        # No atomics, and no loads through the cache that misses a program's own stores.
        assert not any(word in kernel.ptx for word in ("atom.", "\tred.", "ld.global.nc"))
