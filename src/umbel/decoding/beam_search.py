"""Beam search, with the rules of transformers."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice

from umbel.decoding.beams import Beam, Beams, per_length
from umbel.decoding.choice import Choice
from umbel.decoding.task import Task
from umbel.protocols import Steps, Tree
from umbel.results import Generation


def beam_search(task: Task, tree: Tree) -> Steps[Generation]:
    width = task.options.width or 1
    beams = Beams(task, tree, lambda beam: Choice(beam.text, count=candidates_for(task, width)))
    group = Group(task, beams, width, (yield from beams.start()))
    while group.running:
        group.step({})
        yield from beams.advance(group.running)
    return beams.result(group.finished[: task.options.n])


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

    def step(self, penalties: Mapping[int, float]) -> list[int]:
        """Extend the beams by a token. Returns the tokens of those that go on."""
        ranked = heapq.merge(
            *(_extensions(b, penalties) for b in self.running), key=lambda e: -e[0]
        )
        self.running = []
        for rank, (value, parent, token, logprob) in enumerate(
            islice(ranked, candidates_for(self._task, self._width))
        ):
            beam = self._beams.child(parent, token, logprob, value)
            if not beam.text.finish_reason:
                self.running.append(beam)
            elif rank < self._width:
                self.finished.append((beam, self._score(value, beam.text.steps)))
            at_the_limit = len(parent.text.tokens) + 1 == self._task.max_tokens
            if (rank + 1 if at_the_limit else len(self.running)) == self._width:
                break
        self.finished = best_distinct(self.finished, self._width)
        tokens = [beam.text.tokens[-1] for beam in self.running]
        if self.running and self._settled():
            self.running = []
        return tokens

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


def _extensions(
    beam: Beam, penalties: Mapping[int, float]
) -> Iterator[tuple[float, Beam, int, float]]:
    """(summed value, the beam, token, raw log-probability), best first."""
    candidates = beam.candidates
    if penalties:
        lowered = (
            (token, value - penalties.get(token, 0), raw) for token, value, raw in candidates
        )
        candidates = sorted(lowered, key=lambda candidate: -candidate[1])
    return ((beam.value + value, beam, token, raw) for token, value, raw in candidates)
