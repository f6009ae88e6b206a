"""Greedy decoding and sampling: read the prompt once, then fork a branch for each sample."""

from collections.abc import Sequence
from contextlib import suppress

from umbel.decoding.continuation import Continuation
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.randomness import sample_seed
from umbel.decoding.reply import begin
from umbel.decoding.sampler import Sampler
from umbel.decoding.speculation import Proposer
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.protocols import Steps, Tree, TreeBranch
from umbel.results import Generation


def sample(task: Task, tree: Tree) -> Steps[Generation]:
    sampler, empty, samples = Sampler(task), begin(task), []
    for index in range(task.options.n):
        samples.append(_Sample(tree, sampler, empty.fork(), index))
        yield from tree.pause()
    requests = [request for each in samples for request in each.requests]
    shared = sampler.needs_row  # then one copy of the row serves every sample
    prompt = yield from read_prompt(task, tree, requests[:1] if shared else requests)
    growing = {tree.fork(prompt.root): each for each in samples if requests}
    tree.release(prompt.root)
    for index, each in enumerate([] if requests else samples):
        each.text.report(index, branch=index)
    for index, branch in enumerate(growing):
        branch.results = [prompt.results[0 if shared else index]]
    completed: Sequence[TreeBranch] = list(growing)
    while True:
        for branch in completed:
            if not growing[branch].grow(branch):
                del growing[branch]
            yield from tree.pause()
        if not growing:
            break
        completed = yield
    completions = []
    for index, each in enumerate(samples):
        completions.append(each.text.completion(index))
        yield from tree.pause()
    return prompt.generation(completions)


class _Sample:
    def __init__(self, tree: Tree, sampler: Sampler, text: Continuation, index: int) -> None:
        self._task, self._tree, self._sampler, self._index = text.task, tree, sampler, index
        self._seed = sample_seed(text.task.seed, index)
        self._proposer = Proposer(text.task)
        self._guesses: list[int] = []  # at the end of its branch
        self.text = text
        # For the next token, and then for the one after each guess.
        self.requests = [] if text.finish_reason else [sampler.request(text, self._seed)]

    def grow(self, branch: TreeBranch) -> bool:
        """Take the draws up to the first unguessed one, and ask for more. False if it ends."""
        task, text, guesses, right = self._task, self.text, self._guesses, 0
        for result in branch.results:
            token, logprob, top = self._sampler.drawn(text, self.requests[right], result)
            text.accept(token, logprob, top)
            if task.emit:
                text.report(self._index, branch=self._index)
            if text.finish_reason:
                self._tree.release(branch)
                return False
            if right == len(guesses) or token != guesses[right] or self._tree.is_overdue():
                break
            right += 1
        if guesses:
            self._proposer.learn(right)
            branch.truncate(branch.length - len(guesses) + right)
            guesses.clear()
        task.follow(branch, text.tokens)
        self.requests = [self._sampler.request(text, self._seed)]
        proposed = self._proposer.propose(text.tokens, self._tree.spare_rows())
        if proposed and self._tree.can_guess():
            self._look_ahead(branch, proposed)
        branch.ask(self.requests)
        return True

    def _look_ahead(self, branch: TreeBranch, proposed: list[int]) -> None:
        task, text = self._task, self.text
        room = min(task.window.length, branch.capacity) - branch.length
        most = max(min(room, task.max_tokens - len(text.tokens) - 1), 0)
        # A grammar may give up on a text that would never have been drawn.
        with suppress(OptionError):
            for guess in proposed[:most]:
                mask = (edits := self.requests[-1].edits) and edits.allowed
                if mask and (guess in task.end_tokens or not mask[guess // 8] >> guess % 8 & 1):
                    break
                text = text.supposing(guess)
                self.requests.append(self._sampler.request(text, self._seed))
                self._guesses.append(guess)
                if self._tree.is_overdue():
                    break
        branch.extend(self._guesses)
