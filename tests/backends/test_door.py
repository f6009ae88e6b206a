"""Nothing that Python passes can crash the extension."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batches import asking, ints, results_of, sequences_of, tables_of
from umbel.backends.native import _kernels as k
from umbel.backends.native.runner import NativeLogits
from umbel.protocols import Edits, PageTables, Sequences, StateSlots

F32 = k.Dtype.float32
CPU = k.Cpu(k.instruction_sets()[0], 2)
REFUSALS = (ValueError, TypeError)
STRIDE = k.Program.stride_for(4)


def program():
    """Ten token ids, forty positions, two pages. Buffer 1 is the output."""
    result = k.Program(CPU, k.KvCache(k.KvLayout(CPU, [(1, 4)], F32), 2))
    x, y = result.buffer(4, False), result.buffer(4, False)
    result.embed(y, k.Matrix(CPU, 40, 4, F32), True)
    result.embed(x, k.Matrix(CPU, 10, 4, F32), False)
    result.store((x, 0, 4), (x, 0, 4), 0)
    result.attention(y, (x, 0, 4), 0, 1.0, k.NativeSees.past, None, [], 0, [])
    return result


def run(spans=(([1, 9], 0, [1]),), **changes):
    result = np.full((3, STRIDE), np.nan, np.float32)
    good = {"sequences": sequences_of(spans), "sources": None, "copies": ints([])}
    program().run(**good | {"logit_rows": ints([]), "output": 1, "result": result} | changes)
    return result


def ragged(starts=(0, 2), page_starts=(0, 1)):
    return Sequences(
        ints([1, 9]), ints(starts), PageTables(ints([2]), ints([1]), ints(page_starts))
    )


def test_a_good_batch_runs():
    assert (run()[:2, :4] == 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spans": [([10], 0, [0])]}, "token"),
        ({"spans": [([-1], 0, [0])]}, "token"),
        ({"spans": [([1], -1, [0])]}, "position"),
        ({"spans": [([1], 40, [0, 1])]}, "position"),
        ({"spans": [([1], 2**31 - 2, [0])]}, "position"),
        ({"spans": [([1], 32, [0])]}, "page table"),
        ({"spans": [([1], 0, [])]}, "page table"),
        ({"spans": [([1], 0, [2])]}, "page"),
        ({"spans": [([1], 0, [-1])]}, "page"),
        ({"copies": ints([(0, 2)])}, "page"),
        ({"copies": ints([(-1, 0)])}, "page"),
        ({"copies": ints([0])}, "two pages"),
        ({"copies": np.zeros(2, np.int64)}, "int32"),
        ({"copies": ints([0, 0, 0, 0])[::2]}, "contiguous"),
        *(({"sequences": ragged(starts)}, "starts") for starts in ([], [0, 3], [1, 2], [0, 1, 2])),
        *(({"sequences": ragged(page_starts=starts)}, "starts") for starts in ([0, 2], [-1, 1])),
        ({"sources": tables_of([33], [[0]])}, "page table"),
        ({"sources": tables_of([1], [[2]])}, "page"),
        ({"sources": tables_of([1, 1], [[0], [0]])}, "source"),
        ({"sources": tables_of([0], [[]])}, "size"),
        ({"logit_rows": ints([2])}, "selected"),
        ({"logit_rows": ints([-1])}, "selected"),
        ({"output": 2}, "buffer"),
        ({"output": -1}, "buffer"),
        ({"result": np.zeros((1, STRIDE), np.float32)}, "rows"),
        ({"result": np.zeros((3, 4), np.float32)}, "width"),
        (
            {"result": np.zeros(12 * STRIDE + 1, np.uint8)[1:].view(np.float32).reshape(3, STRIDE)},
            "unaligned",
        ),
    ],
)
def test_bad_batches(change, message):
    with pytest.raises(ValueError, match=message):
        run(**change)


@pytest.mark.parametrize(
    "result",
    [
        np.zeros((3, STRIDE)),
        np.zeros((3, 2 * STRIDE), np.float32)[:, ::2],
        np.frombuffer(bytes(12 * STRIDE), np.float32).reshape(3, STRIDE),
        None,
    ],
)
def test_an_output_is_never_silently_copied(result):
    with pytest.raises(TypeError):
        run(result=result)


@pytest.mark.parametrize(
    "call",
    [
        lambda: k.Cpu("quantum", 1),
        lambda: k.Cpu("portable", 0),
        lambda: k.Matrix(None, 1, 1, F32),
        lambda: k.Matrix(CPU, 0, 1, F32),
        lambda: k.Matrix(CPU, 2**30, 1, F32),
        lambda: k.Matrix(CPU, 2, 2, F32).fill(1, np.zeros((2, 2), np.float32)),
        lambda: k.Matrix(CPU, 2, 2, F32).fill(-1, np.zeros((1, 2), np.float32)),
        lambda: k.Matrix(CPU, 2, 2, F32).fill(0, np.zeros((2, 3), np.float32)),
        lambda: k.Matrix(CPU, 2, 2, F32).fill(0, np.zeros((2, 2), np.uint16)),
        lambda: k.KvLayout(CPU, [(2**24, 2**24)], F32),
        lambda: k.KvCache(k.KvLayout(CPU, [(1, 1)], F32), 0),
        lambda: k.KvLayout(CPU, [], F32),
        lambda: k.KvLayout(CPU, [(1, 4), (0, 4)], F32),
        lambda: k.Program(CPU, None),
        lambda: program().embed(0, None, False),
        lambda: program().embed(0, k.Matrix(k.Cpu("portable", 1), 1, 4, F32), False),
        lambda: program().add(0, (0, 1, 4), (0, 0, 4)),
        lambda: program().norm(0, (0, 0, 4), [1.0] * 3, None, 1.0, False),
        lambda: program().linear(0, (1, 0, 4), k.Matrix(CPU, 5, 4, F32), None, None, None),
        lambda: program().linear(0, (1, 0, 4), k.Matrix(CPU, 4, 4, F32), [0.0], None, None),
        lambda: program().linear(0, (1, 0, 4), k.Matrix(CPU, 4, 4, F32), None, 2, None),
        lambda: program().linear(0, (1, 0, 4), k.Matrix(CPU, 8, 4, F32, True), None, None, None),
        lambda: k.Matrix(CPU, 3, 4, F32, True),
        lambda: k.KvLayout(CPU, [(1, 1)], k.Dtype.int8),
        lambda: program().rotary(0, (1, 0, 4), (1, 0, 2), 0),
        lambda: program().attention(0, (1, 0, 4), 1, 1.0, k.NativeSees.past, None, [], 0, []),
        lambda: program().attention(
            0, (1, 0, 4), 0, 1.0, k.NativeSees.past, None, [[0.0, 0.0]], 0, []
        ),
        lambda: program().store((1, 0, 4), (1, 0, 4), 1),
        lambda: program().attention(0, (1, 0, 4), 0, 1.0, k.NativeSees.past, 0, [], 0, []),
        lambda: program().select_rows(0, (1, 0, 4)),
    ],
)
def test_bad_shapes(call):
    with pytest.raises(REFUSALS):
        call()


@pytest.mark.parametrize(
    "asked",
    [
        asking(top_logprobs=10),
        asking(candidates=10),
        asking(target=9),
        asking(target=-2),
        asking(temperature=math.nan),
        asking(top_p=0),
        asking(repetition_penalty=0),
        asking(frequency_penalty=math.nan),
        asking(prompt=[9]),
        asking(output={9: 1}),
        asking(banned=[-1]),
        asking(logit_bias={-1: 0.0}),
        asking(logit_bias={0: math.nan}),
        asking(allowed=b"\xff"),
        asking(allowed=b""),
        asking(mask=b"\xff"),
        asking()._replace(edits=Edits(tokens=ints([1]))),
        asking()._replace(edits=Edits(allowed="text")),
    ],
)
def test_bad_requests(asked):
    logits = NativeLogits(CPU, 9)
    logits.make_room(1)
    assert len(results_of(logits, [asking()])) == 1
    with pytest.raises(REFUSALS):
        results_of(logits, [asked])


@pytest.mark.parametrize(
    "change",
    [
        {"rows": [1]},
        {"rows": [-1]},
        {"params": [None]},
        {"seeds": []},
        {"edits": [None, None]},
        {"logits": np.zeros((1, 8), np.float32)},
    ],
)
def test_bad_columns(change):
    good = {"logits": np.zeros((1, 9), np.float32), "rows": [0], "seeds": [0], "steps": [0]}
    params = NativeLogits(CPU, 9)._register(asking().params)
    good |= {"params": [params], "targets": [-1], "edits": [None]}
    assert k.sample(CPU, **good)[0] == [0]
    with pytest.raises(REFUSALS):
        k.sample(CPU, **good | change)


STATES = k.StateCache(64, 3)
CONVOLUTION = k.NativeConvolution(4, [0.5] * 12, [], True)
DELTA = k.NativeDeltaRule(1, 1, 2, [0.0], [0.0], False)


def experts(count, top_k=2):
    layer = k.NativeExperts(k.NativeActivation.silu, top_k, True)
    for _ in range(count):
        layer.add(k.Matrix(CPU, 6, 4, F32, True), [], k.Matrix(CPU, 4, 3, F32), [], 1.0)
    return layer


@pytest.mark.parametrize(
    ("reads", "writes"),
    [([3], [-1, 0]), ([-2], [-1, 0]), ([0], [-1, 3]), ([0], [0]), ([], [-1, 0]), (None, None)],
)
def test_bad_slots(reads, writes):
    subject, result = program(), np.zeros((2, STRIDE), np.float32)
    subject.convolve(0, (1, 0, 4), CONVOLUTION, STATES, 0)
    step = sequences_of([([1, 9], 0, [1])]), None, ints([]), ints([]), 0, result
    subject.run(*step, StateSlots(ints([-1]), ints([-1, 2])))
    with pytest.raises(REFUSALS):
        subject.run(*step, writes and StateSlots(ints(reads), ints(writes)))


@pytest.mark.parametrize(
    "call",
    [
        lambda: experts(4, top_k=0),
        lambda: program().experts(0, (1, 0, 4), (1, 0, 4), experts(3)),
        lambda: program().experts(0, (1, 0, 4), (1, 0, 4), experts(4, top_k=5)),
        lambda: program().experts(0, (1, 0, 2), (1, 0, 4), experts(4)),
        lambda: k.NativeConvolution(0, [], [], False),
        lambda: k.NativeConvolution(4, [0.5] * 7, [], False),
        lambda: k.NativeConvolution(1, [0.5] * 17, [], False),
        lambda: k.NativeDeltaRule(2, 1, 2, [0.0] * 3, [0.0] * 3, False),
        lambda: k.NativeDeltaRule(1, 1, 2, [0.0], [], False),
        lambda: program().convolve(0, (1, 0, 4), CONVOLUTION, STATES, 57),
        lambda: program().convolve(0, (1, 0, 3), CONVOLUTION, STATES, 0),
        lambda: program().delta_rule(0, (1, 0, 3), (1, 0, 1), (1, 0, 1), DELTA, STATES, 0),
    ],
)
def test_bad_experts_and_recurrent_layers(call):
    with pytest.raises(REFUSALS):
        call()


small = st.integers(-1, 5) | st.sampled_from([0, 1, 4, 31, 2**31 - 1, -(2**31)])
views = st.tuples(st.integers(0, 2), st.just(0), st.sampled_from([4, 4, 1])) | st.tuples(
    small, small, small
)
outs = st.integers(-1, 3)
offsets = st.sampled_from([0, 1, 48, 57, 2**64 - 1])
vectors = st.lists(st.floats(width=32), max_size=2)
operations = st.one_of(
    st.tuples(st.just("buffer"), st.integers(-1, 9), st.booleans()),
    st.tuples(st.just("add"), outs, views, views),
    st.tuples(st.just("select_rows"), outs, views),
    st.tuples(st.just("rotary"), outs, views, views, small),
    st.tuples(st.just("turns"), outs, st.lists(st.floats(width=32), max_size=3), st.just(1.0)),
    st.tuples(st.just("store"), views, views, small),
    st.tuples(
        st.just("attention"),
        outs,
        views,
        small,
        st.floats(width=32),
        st.sampled_from(k.NativeSees),
        small,
        st.lists(st.lists(st.just(1.0), max_size=3), max_size=2),
        st.floats(width=32),
        vectors,
    ),
    st.tuples(st.just("multiply"), outs, views, views, st.sampled_from(k.NativeActivation)),
    st.tuples(st.just("cap"), outs, views, st.floats(width=32)),
    st.tuples(st.just("experts"), outs, views, views, st.builds(experts, st.integers(0, 4))),
    st.tuples(st.just("convolve"), outs, views, st.just(CONVOLUTION), st.just(STATES), offsets),
    st.tuples(
        st.just("delta_rule"), outs, views, views, views, st.just(DELTA), st.just(STATES), offsets
    ),
)
spans = st.lists(
    st.tuples(
        st.lists(small, max_size=3),
        small.map(lambda n: min(n, 2**31 - 4)),
        st.lists(st.integers(0, 2)),
    ),
    max_size=3,
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(operations, max_size=6), spans, st.lists(small, max_size=2), outs)
def test_any_program_runs_or_is_refused_and_stays_in_its_output(steps, spans, selected, output):
    subject = program()
    for name, *arguments in steps:
        with contextlib.suppress(ValueError):
            getattr(subject, name)(*arguments)
    fenced = np.full((8, STRIDE), 7, np.float32)
    batch = sequences_of(spans)
    slots = StateSlots(ints([-1] * len(spans)), ints([2] * len(batch.tokens)))
    with contextlib.suppress(ValueError):
        subject.run(batch, None, ints([]), ints(selected), output, fenced[1:-1], slots)
    assert (fenced[[0, -1]] == 7).all()
