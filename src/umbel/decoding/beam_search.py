"""Beam search, with the rules of transformers, and in diverse groups."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeAlias

from umbel.decoding.beams import Beam, Beams, per_length
from umbel.decoding.task import Task
from umbel.protocols import Steps, Tree
from umbel.results import Generation

_Successor: TypeAlias = tuple[float, Beam, int, float]  # value, parent, token, log-probability


def beam_search(task: Task, tree: Tree) -> Steps[Generation]:
    width = task.options.width or 1
    beams = Beams(task, tree, candidates_for(task, width))
    group = Group(task, beams, width, (yield from beams.start()))
    while group.running:
        yield from group.step({})
        yield from beams.advance(group.running)
    return beams.result(group.finished[: task.options.n])


def diverse_beam_search(task: Task, tree: Tree) -> Steps[Generation]:
    """With the Hamming penalty (Vijayakumar et al., 2016)."""
    options, width = task.options, task.options.width or 1
    size = width // options.groups
    count = candidates_for(task, size) + width - size  # the other groups can spoil so many
    beams = Beams(task, tree, count)
    root = yield from beams.start()
    groups = [Group(task, beams, size, root) for _ in range(options.groups)]
    while any(group.running for group in groups):
        penalties: defaultdict[int, float] = defaultdict(float)
        for group in groups:
            for token in (yield from group.step(penalties)):
                penalties[token] += options.diversity
        yield from beams.advance([beam for group in groups for beam in group.running])
    return beams.result(best_distinct([pair for g in groups for pair in g.finished], options.n))


def candidates_for(task: Task, width: int) -> int:
    """So many that `width` are left even if every beam's best are its end tokens."""
    return max(2, 1 + len(task.end_tokens) * (not task.options.ignore_eos)) * width


def best_distinct(scored: list[tuple[Beam, float]], count: int) -> list[tuple[Beam, float]]:
    """Groups can end on one sequence, and a constraint draws out many spellings of one text."""
    distinct: dict[object, tuple[Beam, float]] = {}
    for beam, score in sorted(scored, key=lambda pair: -pair[1]):
        text = beam.text
        distinct.setdefault(
            text.text if text.constraint else (*text.tokens, text.end_token), (beam, score)
        )
    return list(distinct.values())[:count]


class Group:
    """`width` running beams, and the best `width` that have ended."""

    def __init__(self, task: Task, beams: Beams, width: int, root: Beam) -> None:
        self._task, self._beams, self._width = task, beams, width
        self.running = [] if root.text.finish_reason else [root]
        self.finished = [(root, 0.0)] if root.text.finish_reason else []  # with scores, best first

    def step(self, penalties: Mapping[int, float]) -> Steps[list[int]]:
        """Extend the beams by a token. Returns the tokens taken, end tokens aside."""
        successors = (_successors(beam, penalties) for beam in self.running)
        ranked = heapq.merge(*successors, key=lambda successor: -successor[0])
        taken = yield from (self._constrained if self._task.constraint else self._free)(ranked)
        self.running = [beam for beam in taken if not beam.text.finish_reason]
        ended = [(b, self._score(b.value, b.text.steps)) for b in taken if b.text.finish_reason]
        self.finished = best_distinct(self.finished + ended, self._width)
        if self.running and self._settled():
            self.running = []
        return [beam.text.tokens[-1] for beam in taken if beam.text.end_token is None]

    def _free(self, ranked: Iterator[_Successor]) -> Steps[list[Beam]]:
        """The best `width` that go on, and those that end with a rank within `width`."""
        taken, going_on = [], 0
        limit = self._width if self._last_step() else candidates_for(self._task, self._width)
        for rank, (value, parent, token, logprob) in enumerate(islice(ranked, limit)):
            beam = yield from self._beams.child(parent, token, logprob, value)
            if not beam.text.finish_reason or rank < self._width:
                taken.append(beam)
            going_on += not beam.text.finish_reason
            if going_on == self._width:
                break
        return taken

    def _constrained(self, ranked: Iterator[_Successor]) -> Steps[list[Beam]]:
        """A mask forces tokens that the model finds unlikely, the end token above all. So a valid
        text is kept whatever its rank, and spellings of one text share one place."""
        taken, spelled, places = [], set(), self._width
        for value, parent, token, logprob in ranked:
            if token in self._task.end_tokens:
                taken.append((yield from self._beams.child(parent, token, logprob, value)))
            elif places:
                text = b"".join(map(self._task.tokenizer.token_bytes, [*parent.text.tokens, token]))
                if text not in spelled:
                    spelled.add(text)
                    taken.append((yield from self._beams.child(parent, token, logprob, value)))
                    places -= not taken[-1].text.finish_reason or self._last_step()
        return taken

    def _last_step(self) -> bool:
        return any(len(b.text.tokens) + 1 == self._task.max_tokens for b in self.running[:1])

    def _settled(self) -> bool:
        options, leader = self._task.options, self.running[0]
        if len(self.finished) < self._width:
            return False
        if options.early_stopping is True:
            return True
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        length = self._task.max_tokens if hopeful else leader.text.steps
        return self._score(leader.value, length) <= self.finished[-1][1]

    def _score(self, total: float, length: int) -> float:
        return per_length(total, length, self._task.options.length_penalty)


def _successors(beam: Beam, penalties: Mapping[int, float]) -> Iterator[_Successor]:
    """Best first."""
    candidates = beam.candidates
    if penalties and beam.text.forced is None:
        lowered = ((t, value - penalties.get(t, 0), raw) for t, value, raw in candidates)
        candidates = sorted(lowered, key=lambda candidate: -candidate[1])
    return ((beam.value + value, beam, token, raw) for token, value, raw in candidates)
