"""Greedy decoding and sampling: read the prompt once, then fork a branch for each sample."""

from collections.abc import Sequence
from functools import partial

from umbel.decoding.continuation import Continuation
from umbel.decoding.drafting import Drafter
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.randomness import sample_seed
from umbel.decoding.reply import begin
from umbel.decoding.sampler import Sampler
from umbel.decoding.speculation import Lookahead, PromptLookup
from umbel.decoding.task import Task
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
    if (draft := tree.draft) and task.options.use_cache:
        read = len(task.prompt.given) - prompt.cached_tokens
        for each in samples:
            each.drafter = Drafter(task, draft, sampler.params, read)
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
        self._lookup = PromptLookup(text.task)
        self._ahead: Lookahead | None = None  # its guesses are at the end of the branch
        self.drafter: Drafter | None = None
        self.text = text
        # For the next token, and then for the one after each guess.
        self.requests = [] if text.finish_reason else [sampler.request(text, self._seed)]

    def grow(self, branch: TreeBranch) -> bool:
        """Take the draws up to the first unguessed one, and ask for more. False if it ends."""
        task, text, ahead, right = self._task, self.text, self._ahead, 0
        guesses = ahead.guesses if ahead else ()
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
        if ahead:
            ahead.settle(right)
            self._ahead = None
        task.follow(branch, text.tokens)
        self.requests = [self._sampler.request(text, self._seed)]
        branch.ask(self.requests)
        spare_rows = self._tree.spare_rows()
        found = self._lookup.propose(text.tokens, spare_rows)
        count = self.drafter.worth(spare_rows) if self.drafter else 0
        if (found or count) and self._tree.can_guess():
            self._look_ahead(branch, found, count)
        return True

    def _look_ahead(self, branch: TreeBranch, found: list[int], count: int) -> None:
        """The draft's `count` guesses, unless lookup, which costs nothing, has `found` as many."""
        ahead = self._ahead = Lookahead(
            branch, self.text, self._sampler, self._seed, self.requests, self._lookup
        )
        is_better = count > len(found) or count == self._task.options.speculate
        if self.drafter and is_better and not ahead.is_full:
            self._tree.run_on_draft(partial(self.drafter.guess, ahead, count, found))
        else:
            ahead.take(found, self._tree)
