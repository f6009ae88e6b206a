"""The planner, and attention on its jobs, against NumPy."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.support.batches import sequences_of, tables_of
from umbel.backends.cuda import planner
from umbel.backends.cuda.kernels import attention, pages, rotary
from umbel.backends.cuda.planner import Planner, bucket, fields_of
from umbel.model.ops import AttentionSpec, KVSpec

PAGE = 16


def planned(work, job_rows=16, spare_parts=999, sources=None):
    """`work` has a sequence's first row's position, its count of rows, and its pages."""
    sequences = sequences_of([([0] * count, start, pages) for start, count, pages in work])
    rows = bucket(len(sequences.tokens))
    numbers = Planner(PAGE, job_rows, spare_parts).plan(sequences, rows, sources).numbers
    return fields_of(numbers, rows)


def jobs_of(fields):
    """Each one's members, and its segments."""
    (count, start), numbers = fields.own.header, fields.numbers
    return [
        (numbers[at : at + 2 * size].reshape(-1, 2).tolist(), range(first, stop))
        for at, size, first, stop in numbers[start : start + 4 * count].reshape(-1, 4)
    ]


def test_branches_read_their_prompt_once_wherever_they_are_in_the_batch():
    work = [(520, 1, [*range(32 * (i % 2), 32 * (i % 2) + 32), 99 + i]) for i in range(32)]
    shared = [(len(members), *segments) for members, segments in jobs_of(planned(work))]
    assert sorted(shared) == [(1, 2)] * 32 + [(16, 0)] * 2 + [(16, 1)] * 2


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 90), st.floats(0, 1)), min_size=1),
    st.integers(1, 64),
    st.integers(0, 3000),
)
def test_a_rows_parts_cover_its_segments_in_order_and_fit_their_memory(shapes, job_rows, spare):
    work = []
    for number, (start, count, share) in enumerate(shapes, 1):
        common = int(share * (start // PAGE))
        own = range(1000 * number + common, 1000 * number + (start + count - 1) // PAGE + 1)
        work.append((start, count, [*range(common), *own]))
    fields, parts = planned(work, job_rows, spare), {}
    reaches, tables, starts = fields.own[1:]
    for members, segments in jobs_of(fields):
        assert len(members) <= job_rows
        for row, part in members:
            assert starts[row] <= part < starts[row + 1]
            assert parts.setdefault(part, segments) is segments
            used = min(reaches[row] // PAGE + 1, segments.stop * planner.SEGMENT // PAGE)
            ours, leaders = (fields.numbers[tables[r] :][:used] for r in (row, members[0][0]))
            assert (ours == leaders).all()
    total = sum(count for _, count, _ in work)
    for row in range(total):
        own = [parts[part] for part in range(starts[row], starts[row + 1])]
        assert [s for each in own for s in each] == [*range(reaches[row] // planner.SEGMENT + 1)]
        assert all(len(each) == 1 for each in own[1:])  # or the folds would be in another order
    assert starts[total] == starts[-1] <= max(spare, len(reaches))
    assert (fields.slots[total:] < 0).all()


def test_few_buckets_waste_little():
    assert len({bucket(rows) for rows in range(1, 2049)}) == 28
    assert all(0.8 * bucket(rows) < rows <= bucket(rows) for rows in range(65, 2049))


def attend(q, cache, work, spec, extras=(None, None), spare_parts=60, sources=None):
    job_rows = attention.rows_in_a_job(q.shape[1] // cache[0, 0, 0].numel(), cache.shape[-1])
    fields = planned(work, job_rows, spare_parts, sources)
    fields = fields_of(torch.from_numpy(fields.numbers).to(q.device), rows := len(fields.tokens))
    padded = torch.cat([q, q.new_zeros(rows - len(q), q.shape[1])])
    reading, sizes = fields.source if sources else fields.own, {"most_parts": 60, "programs": 3}
    y = attention.attend(
        padded, cache, reading, fields.numbers, fields.positions, spec, *extras, **sizes
    )
    assert not y[len(q) :].any()
    return y[: len(q)]


def expected(q, cache, table, position, reach, spec, bias, sinks):
    """For one row."""
    k, v = cache[table].flatten(0, 1)[: reach + 1].double().cpu().numpy().transpose(1, 2, 0, 3)
    q = q.double().cpu().numpy().reshape(len(k), -1, k.shape[-1])
    scores, distances = q @ k.swapaxes(1, 2) * spec.scale, np.arange(reach + 1) - position
    scores = spec.cap * np.tanh(scores / spec.cap) if spec.cap else scores
    if bias is not None:
        scores += bias.double().cpu().numpy()[..., np.clip(distances, -9, 9) + 9]
    scores[..., distances <= -(spec.window or np.inf)] = -np.inf
    sink = np.full(q.shape[:2], -np.inf) if sinks is None else sinks.cpu().numpy()
    shares = softmax(np.concatenate([scores, sink.reshape(len(k), -1, 1)], -1), -1)
    return (shares[..., :-1] @ v).ravel()


@pytest.mark.parametrize(
    ("group", "kv_heads", "size", "dtype", "options"),
    [
        (3, 2, 22, torch.bfloat16, {}),
        (1, 1, 7, torch.float16, {"window": 45, "cap": 2.0, "sinks": True}),
        (2, 2, 64, torch.float16, {"sees": "source", "bias": True}),
        (17, 1, 130, torch.float16, {"window": 20, "bias": True}),  # more heads than a job's lanes
    ],
)
def test_against_numpy_and_in_any_jobs(device, monkeypatch, group, kv_heads, size, dtype, options):
    monkeypatch.setattr(planner, "SEGMENT", 64)
    rng, heads = np.random.default_rng(0), group * kv_heads

    def random(*shape, dtype=dtype):
        return torch.tensor(rng.normal(size=shape)).to(device, dtype)

    spec = AttentionSpec(KVSpec(0, kv_heads, size), size**-0.5, buckets=(0,) * 19, **options)
    bias = random(kv_heads, group, 19) if spec.bias else None
    sinks = random(heads, dtype=torch.float32) if spec.sinks else None
    prompt = [9, 2, 7, 4, 0, 5, 1, 8]
    work = [(130, 1, [*prompt, 3]), (0, 1, [10]), (126, 3, [*prompt[:7], 11, 6])]
    cache, q = random(12, PAGE, 2, kv_heads, size), random(5, heads * size)
    cache[3, 3:] = cache[10, 1:] = cache[6, 1:] = torch.nan  # which nothing has written
    sources = None
    if spec.sees == "source":
        sources = tables_of([start + count for start, count, _ in work], [w[2] for w in work])

    y = attend(q, cache, work, spec, (bias, sinks), sources=sources)
    rows = [(p, start + i, start + count - 1) for start, count, p in work for i in range(count)]
    for row, (table, position, last) in enumerate(rows):
        wanted = expected(
            q[row], cache, table, position, last if sources else position, spec, bias, sinks
        )
        assert_allclose(y[row].double().cpu(), wanted, rtol=0, atol=2 * torch.finfo(dtype).eps)
    # With less memory for parts, a job folds two segments itself.
    assert torch.equal(attend(q, cache, work, spec, (bias, sinks), 10, sources), y)
    if not sources:
        assert torch.equal(
            attend(q[3:4], cache, [(127, 1, work[2][2])], spec, (bias, sinks), 0), y[3:4]
        )


def test_a_page_beyond_the_reach_of_32_bits(device):
    shape, last = (1, 2**22 + 2, PAGE, 2, 1, 16), 2**22 + 1
    if device.type == "cpu":  # which takes memory only where it is written
        pool = torch.frombuffer(mmap.mmap(-1, 2 * int(np.prod(shape))), dtype=torch.float16)
    else:
        pool = torch.empty(shape, dtype=torch.float16, device=device)
    pool, x = pool.view(shape), rotary.Heads(torch.arange(16.0, device=device)[None])
    numbers = torch.tensor([last - 1, last, 0, 0, (last - 1) * PAGE]).to(device, torch.int32)
    q = rotary.place(x, x, x, None, pool[0], numbers[4:])
    pages.copy_pages(pool, numbers[:2])
    y = attend(q, pool[0], [(0, 1, [last])], AttentionSpec(KVSpec(0, 1, 16), 1.0))
    assert torch.equal(y, q)
    assert y.tolist() == x.x.tolist()
