"""The choice of tokens on a CUDA device: three kernels, and one small copy back.

What they are asked goes to the device in the step's own copy.
"""

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from umbel.backends.cuda.kernels import sampling as kernels
from umbel.backends.pytorch.devices import current, memory_for, upload
from umbel.protocols import NO_TOKEN, Edits, Indices, SamplerOutput, SamplingBatch, SamplingParams

_TABLE_WORDS = 1 << 20  # at least, for registered parameters
_ANSWER_WORDS = 1 << 22  # that one copy brings back, unless a single job has more
_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny

_SCORE, _COPY, _GREEDY, _DRAW, _LIST = (
    kind.value for kind in (kernels.SCORE, kernels.COPY, kernels.GREEDY, kernels.DRAW, kernels.LIST)
)
_ANSWER = kernels.ANSWER_FIELDS.value
_JOB = struct.Struct("4qQ8q")  # the kernels' fields; the seed has no sign
_PARAMS = struct.Struct(f"{kernels.PARAM_FIELDS.value}d")


class _Registered(NamedTuple):
    """A request's parameters on the device, and what they ask for."""

    offset: int  # in words
    kind: int
    best: int  # how many of the best tokens matter: top-k or the candidates, and 0 for all
    edits: bool  # whether they change the logits by themselves
    penalises: bool  # whether the output's tokens matter


class _Question(NamedTuple):
    """A job, before it has its place in the buffers."""

    request: int
    params: _Registered
    kind: int
    best: int
    words: int  # that it answers with, beyond what every job does
    is_top: bool = False  # a second job of its request, for the raw model's likeliest tokens


class _RoundTrip(NamedTuple):
    """Jobs whose answers come back in one copy."""

    questions: list[_Question]
    is_edited: list[bool]  # each one's logits
    place: slice  # among the numbers that were packed


class CudaLogits:
    """A runner keeps one, and sets `jobs` and `rows` for each batch. In Triton's interpreter they
    are on the CPU."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows  # [rows, vocabulary], in float32, with any stride between rows
        self._device, self._size = rows.device, rows.shape[1]
        self._registered = WeakKeyDictionary[SamplingParams, _Registered]()
        self.jobs = rows.new_empty(0, dtype=torch.int32)  # the result of `pack`, on the device
        self._packed: SamplingBatch | None = None
        self._rounds: list[_RoundTrip] = []
        self._tables, self._used = rows.new_empty(0, dtype=torch.int32), 0
        self._chooser = kernels.Chooser(self._size)

    def pack(self, batch: SamplingBatch | None) -> Indices:
        """The kernels' jobs for the next `sample`. A request's first also sends its parameters."""
        self._packed, self._rounds, words = None, [], bytearray()
        if batch:
            self._check_ids([target for target in batch.targets if target != NO_TOKEN])
            self._register(batch.params)
            for questions in _in_rounds(self._questions(batch)):
                jobs, is_edited = self._jobs_for(batch, questions)
                place = slice(len(words) // 4, (len(words) + len(jobs)) // 4)
                self._rounds.append(_RoundTrip(questions, is_edited, place))
                words += jobs
        self._packed = batch
        return np.frombuffer(words, np.int32)

    def sample(self, batch: SamplingBatch) -> SamplerOutput:
        self._check(batch)
        total = len(batch.rows)
        floats = [math.nan] * total
        output = SamplerOutput(
            list(batch.targets), floats, floats.copy(), [()] * total, [()] * total, [None] * total
        )
        memory = memory_for(
            "choosing tokens", self._device, "Lower cache_memory, to leave more for the work"
        )
        with torch.inference_mode(), current(self._device), memory:
            if batch is not self._packed:
                self.jobs = upload(self.pack(batch), np.int32, self._device)
            self._packed = None  # so that its requests' parameters can go
            for each in self._rounds:
                self._answer(each, output)
        return output

    def _check(self, batch: SamplingBatch) -> None:
        """The kernels check no bounds."""
        rows = self.rows
        if (rows.dtype, rows.device, rows.shape[1]) != (torch.float32, self._device, self._size):
            raise ValueError(f"the logits must be {self._size} of float32, on {self._device}")
        if rows.stride(1) != 1 and self._size > 1:
            raise ValueError("a row of logits must be contiguous")
        if min(batch.rows, default=0) < 0 or max(batch.rows, default=-1) >= len(rows):
            raise ValueError("a row is outside the logits")

    def _check_ids(self, ids: Sequence[int]) -> None:
        if ids and not 0 <= np.min(ids) <= np.max(ids) < self._size:
            raise ValueError("unknown token id")

    def _words_of(self, mask: bytes | None) -> bytes:
        if mask is None:
            return b""
        if 8 * len(mask) < self._size:
            raise ValueError("the mask is short")
        length = -(-self._size // 32) * 4
        return mask[:length].ljust(length, b"\0")

    def _register(self, wanted: Sequence[SamplingParams]) -> None:
        """New ones go after the old. When there is no room, all start afresh, which drops the
        tables of requests that have ended."""
        new = {each: self._table(each) for each in set(wanted) if each not in self._registered}
        if not new:
            return
        if self._used + sum(map(len, new.values())) // 4 > len(self._tables):
            self._registered.clear()
            new = {each: new.get(each) or self._table(each) for each in set(wanted)}
            room = max(sum(map(len, new.values())), _TABLE_WORDS)  # four times their words
            self._tables, self._used = self._tables.new_empty(room), 0
        words = torch.frombuffer(bytearray().join(new.values()), dtype=torch.int32)
        # CUDA stages pageable memory before it returns.
        self._tables[self._used : self._used + len(words)].copy_(words, non_blocking=True)
        for params, table in new.items():
            self._registered[params] = _described(params, self._used, self._size)
            self._used += len(table) // 4

    def _table(self, params: SamplingParams) -> bytes:
        if max(params.top_logprobs, params.candidates) > self._size:
            raise ValueError("top_logprobs or candidates is outside the vocabulary")
        prompt, biased = params.prompt_tokens, array("i", params.logit_bias)
        self._check_ids(prompt + biased)
        mask, temperature = self._words_of(params.allowed), params.temperature
        settings = _PARAMS.pack(
            min(max(1 / temperature, _SMALLEST), _LARGEST) if temperature else 1,
            params.top_p,
            math.log(params.min_p) if params.min_p > 0 else -math.inf,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
            len(prompt),
            len(biased),
            bool(mask),
        )
        return _aligned(settings, prompt, biased, array("f", params.logit_bias.values()), mask)

    def _questions(self, batch: SamplingBatch) -> Iterator[_Question]:
        for i, (params, target) in enumerate(zip(batch.params, batch.targets, strict=True)):
            own = self._registered[params]
            if own.kind == _COPY:
                yield _Question(i, own, _COPY, 0, self._size)
            elif target != NO_TOKEN:
                yield _Question(i, own, _SCORE, 0, 0)
            else:
                yield _Question(i, own, own.kind, own.best, 3 * params.candidates)
            if top := params.top_logprobs:
                yield _Question(i, own, _LIST, top, 3 * top, is_top=True)

    def _answer(self, asked: _RoundTrip, output: SamplerOutput) -> None:
        questions, is_edited, place = asked
        start, jobs = _ANSWER * len(questions), self.jobs[place].view(torch.int64)
        on_device = self.rows.new_empty(start + sum(question.words for question in questions))
        self._chooser.run(len(questions), jobs, self.rows, self._tables, on_device)
        values = on_device.cpu().numpy()  # the one place where a step waits for the device

        answers = values[:start].reshape(-1, _ANSWER).tolist()
        for question, edited, answer in zip(questions, is_edited, answers, strict=True):
            i, _, kind, best, words, is_top = question
            number, logit, peak, total = answer
            output.log_normalisers[i] = shift = peak + math.log(total) if total > 0 else math.nan
            if kind != _LIST:
                output.tokens[i], output.logprobs[i] = int(number), logit - shift
                if kind == _COPY:
                    output.rows[i] = values[start : start + words].copy()
            elif total > 0:
                table = values[start : start + 3 * int(number)].reshape(-1, 3)
                table = table.take((-table[:, 1]).argsort(kind="stable"), 0)  # ties stay by id
                ids = table[:, 0].astype(np.int32).tolist()
                logprobs = (table[:, 2].astype(np.float64) - shift).tolist()
                if is_top:
                    output.top[i] = _filled(list(zip(ids, logprobs, strict=True)), best)
                else:
                    ranks = table[:, 1].tolist() if edited else logprobs
                    output.candidates[i] = list(zip(ids, ranks, logprobs, strict=True))
            start += words

    def _jobs_for(
        self, batch: SamplingBatch, questions: list[_Question]
    ) -> tuple[bytes, list[bool]]:
        """The jobs and then their edits; and whether each job's logits are edited."""
        jobs, tail, listed, is_edited = bytearray(), bytearray(), array("i"), []
        rows, _, seeds, steps, targets, all_edits = batch
        answer_at, tail_at = _ANSWER * len(questions), _JOB.size * len(questions)
        for i, params, kind, best, words, is_top in questions:
            edits_at, lengths = (tail_at + len(tail)) // 4, (0, 0, 0)
            if (edits := all_edits[i]) and kind >= _GREEDY and not is_top:
                tokens, counts = (edits if params.penalises else Edits())[:2]
                if len(tokens) != len(counts):
                    raise ValueError("each token needs a count")
                mask = self._words_of(edits.allowed)
                tail += b"".join((tokens, counts, edits.banned, mask))
                listed += tokens + edits.banned
                lengths = len(tokens), len(edits.banned), bool(mask)
            edited = not is_top and (params.edits or any(lengths))
            asked = kind, rows[i], params.offset, best, seeds[i], steps[i], targets[i]
            jobs += _JOB.pack(*asked, answer_at, edited, edits_at, *lengths)
            is_edited.append(edited)
            answer_at += words
        self._check_ids(listed)
        return _aligned(jobs, tail), is_edited


def _described(params: SamplingParams, offset: int, size: int) -> _Registered:
    if params.keep_row:
        kind, best = _COPY, 0
    elif params.candidates:
        kind, best = _LIST, params.candidates
    elif params.temperature:
        kind, best = _DRAW, params.top_k if params.top_k < size else 0
    else:
        kind, best = _GREEDY, 0
    repeats = params.repetition_penalty != 1
    edits = repeats or bool(params.logit_bias or params.allowed)
    penalises = repeats or bool(params.presence_penalty or params.frequency_penalty)
    return _Registered(offset, kind, best, edits, penalises)


def _aligned(*parts: Any) -> bytes:
    """Buffers of words, joined and padded to 16 bytes, which Triton compiles its pointers for."""
    joined = b"".join(parts)
    return joined + bytes(-len(joined) % 16)


def _in_rounds(questions: Iterator[_Question]) -> Iterator[list[_Question]]:
    """One, unless whole rows or long lists are asked for."""
    part: list[_Question] = []
    words = 0
    for question in questions:
        if part and words + question.words > _ANSWER_WORDS:
            yield part
            part, words = [], 0
        part.append(question)
        words += question.words
    if part:
        yield part


def _filled(top: list[tuple[int, float]], length: int) -> list[tuple[int, float]]:
    """The kernels list no token whose logit is -inf."""
    if len(top) < length:
        listed = {token for token, _ in top}
        top += islice(((t, -math.inf) for t in count() if t not in listed), length - len(top))
    return top
