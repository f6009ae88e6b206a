"""What every beam search does between its decisions: grow the winners, release the losers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from umbel.decoding.continuation import Continuation
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.randomness import noise_key, path_key, sample_seed
from umbel.decoding.reply import begin
from umbel.decoding.sampler import Sampler, dead_end
from umbel.decoding.task import Task
from umbel.protocols import Candidate, LogitsRequest, LogitsResult, Steps, Top, Tree, TreeBranch
from umbel.results import Generation


@dataclass(eq=False)
class Beam:
    text: Continuation
    value: float  # what the search ranks it by
    key: int  # of the noise for its next token, in a stochastic search
    branch: TreeBranch | None = None  # its parent's, until `advance`
    number: int | None = None  # in events; None for the prompt
    candidates: Sequence[Candidate] = ()  # for its next token
    top: Top = ()


class Beams:
    def __init__(self, task: Task, tree: Tree, candidates: int) -> None:
        """Each running beam will have so many `candidates`."""
        self._task, self._tree, self._sampler = task, tree, Sampler(task, candidates)
        self._numbers = count()
        self._branches: list[TreeBranch] = []

    def start(self) -> Steps[Beam]:
        """The prompt as a beam."""
        beam = Beam(begin(self._task), 0.0, noise_key(sample_seed(self._task.seed, 0), 0))
        requests = [] if beam.text.finish_reason else [self._sampler.request(beam.text)]
        self._prompt = yield from read_prompt(self._task, self._tree, requests)
        beam.branch = self._prompt.root
        self._branches = [beam.branch]
        for request, result in zip(requests, self._prompt.results, strict=True):
            self._take(beam, request, result)
        return beam

    def child(self, parent: Beam, token: int, logprob: float, value: float) -> Steps[Beam]:
        yield from self._tree.pause()
        text = parent.text.fork()
        text.accept(token, logprob, parent.top)
        child = Beam(text, value, path_key(parent.key, token), parent.branch, next(self._numbers))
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
        waiting: dict[TreeBranch, tuple[Beam, LogitsRequest]] = {}
        for beam in running:
            assert beam.branch is not None
            self._task.follow(beam.branch, beam.text.tokens)
            waiting[beam.branch] = beam, (request := self._sampler.request(beam.text))
            beam.branch.ask([request])
            yield from self._tree.pause()
        self._branches = list(waiting)
        while waiting:
            for branch in (yield):
                self._take(*waiting.pop(branch), *branch.results)
                yield from self._tree.pause()

    def result(self, finished: Sequence[tuple[Beam, float]]) -> Generation:
        """From beams in order, each with its score."""
        if not finished:
            raise dead_end(self._task)
        completions = []
        for index, (beam, score) in enumerate(finished):
            beam.text.report(index, next(self._numbers), whole=True)
            completions.append(replace(beam.text.completion(index), score=score))
        return self._prompt.generation(completions)

    def _take(self, beam: Beam, request: LogitsRequest, result: LogitsResult) -> None:
        beam.candidates, beam.top = self._sampler.candidates(beam.text, request, result, beam.key)


def per_length(total: float, length: int, length_penalty: float) -> float:
    return total / float(max(length, 1) ** length_penalty)
