"""What every beam search does between its decisions: grow the winners, release the losers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from umbel.decoding.choice import Choice
from umbel.decoding.continuation import Continuation
from umbel.decoding.draws import dead_end
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.task import Task
from umbel.protocols import Branch, Candidate, Reading, Steps, Tree
from umbel.results import Generation


@dataclass(eq=False)
class Beam:
    text: Continuation
    value: float  # what the search ranks it by
    branch: Branch | None = None  # its parent's, until `advance`
    number: int | None = None  # in events; None for the prompt
    candidates: Sequence[Candidate] = ()  # for its next token
    top: Sequence[tuple[int, float]] = ()


class Beams:
    def __init__(self, task: Task, tree: Tree, choose: Callable[[Beam], Choice]) -> None:
        self._task, self._tree, self._choose = task, tree, choose
        self._numbers = count()
        self._branches: list[Branch] = []

    def start(self) -> Steps[Beam]:
        """The prompt as a beam."""
        beam = Beam(Continuation(self._task), 0.0)
        choices = [] if beam.text.finish_reason else [self._choose(beam)]
        self._prompt = yield from read_prompt(self._task, self._tree, [c.query for c in choices])
        beam.branch = self._prompt.root
        self._branches = [beam.branch]
        for choice, reading in zip(choices, self._prompt.readings, strict=True):
            self._take(beam, choice, reading)
        return beam

    def child(self, parent: Beam, token: int, logprob: float, value: float) -> Beam:
        text = parent.text.fork()
        text.accept(token, logprob, parent.top)
        child = Beam(text, value, parent.branch, next(self._numbers))
        assert child.number is not None
        text.report(None, child.number, parent.number)
        return child

    def advance(self, running: Sequence[Beam]) -> Steps[None]:
        """Give each of these new beams its own branch and its candidates, and drop the rest."""
        unclaimed = dict.fromkeys(self._branches)
        for beam in running:
            assert beam.branch is not None
            if beam.branch in unclaimed:
                del unclaimed[beam.branch]  # a first child takes its parent's over
            else:
                beam.branch = self._tree.fork(beam.branch)
        for loser in unclaimed:
            self._tree.release(loser)
        waiting: dict[Branch, tuple[Beam, Choice]] = {}
        for beam in running:
            assert beam.branch is not None
            self._task.window.follow(beam.branch, self._task.prompt.tokens, beam.text.tokens)
            waiting[beam.branch] = beam, (choice := self._choose(beam))
            self._tree.ask(beam.branch, [choice.query])
        self._branches = list(waiting)
        while waiting:
            for branch, (reading,), _ in (yield):
                self._take(*waiting.pop(branch), reading)

    def result(self, finished: Sequence[tuple[Beam, float]]) -> Generation:
        """From beams in order, each with its score."""
        if not finished:
            raise dead_end(self._task)
        for index, (beam, _) in enumerate(finished):
            beam.text.report(index, next(self._numbers), whole=True)
        completions = [replace(beam.text.completion(), score=score) for beam, score in finished]
        return self._prompt.generation(completions)

    @staticmethod
    def _take(beam: Beam, choice: Choice, reading: Reading) -> None:
        beam.candidates, beam.top = choice.candidates(reading), reading.top


def per_length(total: float, length: int, length_penalty: float) -> float:
    return total / float(max(length, 1) ** length_penalty)
