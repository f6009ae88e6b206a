"""Reading a prompt, and scoring given tokens: what every method starts with."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from umbel.decoding.sampler import logprob_of
from umbel.decoding.task import Task
from umbel.protocols import LogitsRequest, LogitsResult, Steps, Tree, TreeBranch
from umbel.results import Alternative, Completion, Generation


class ReadPrompt(NamedTuple):
    task: Task
    root: TreeBranch
    results: list[LogitsResult]
    cached_tokens: int
    logprobs: list[float | None] | None
    top_logprobs: list[list[Alternative] | None] | None

    def generation(self, completions: list[Completion]) -> Generation:
        prompt, scores = self.task.prompt.given, (self.logprobs, self.top_logprobs)
        return Generation(prompt, completions, self.task.seed, self.cached_tokens, *scores)


def read_prompt(task: Task, tree: Tree, requests: Sequence[LogitsRequest]) -> Steps[ReadPrompt]:
    """Get the results of `requests`, for the prompt's last position, and score it if asked."""
    tokens, start = task.prompt.tokens, task.window.start(len(task.prompt.tokens))
    root = task.prompt.root(tree, use_cache=task.options.use_cache)
    if start:
        root.restart(tokens[start:])
    is_scored = task.options.prompt_logprobs
    scored = range(1, len(tokens) if is_scored else 1)
    # A prompt longer than the context has tokens that earlier windows must score.
    own = [i for i in scored if task.window.start(i) == start]
    earlier = ask_targets(task, tree, root, tokens, scored[: len(scored) - len(own)])
    asked = [*(task.scoring(i - 1 - start, tokens[i]) for i in own), *requests]
    if asked:
        root.ask(asked)
    results = yield from gather(tree, [*earlier, root] if asked else earlier, keep=root)
    logprobs = [None, *map(logprob_of, results[: len(scored)])]
    tops = [None, *(task.alternatives(result.top) for result in results[: len(scored)])]
    scores = (logprobs, tops if task.options.top_logprobs else None) if is_scored else (None, None)
    return ReadPrompt(task, root, results[len(scored) :], root.cached_tokens * bool(asked), *scores)


def ask_targets(
    task: Task, tree: Tree, root: TreeBranch, tokens: Sequence[int], targets: range
) -> list[TreeBranch]:
    """Ask for the log-probabilities of `tokens[i]`, on a fork of the prompt for each window."""
    branches = []
    for start, group in groupby(targets, task.window.start):
        indices, branch = list(group), tree.fork(root)
        if start == task.window.start(len(task.prompt.tokens)):
            branch.extend(tokens[len(task.prompt.tokens) : indices[-1]])
        else:
            branch.restart(tokens[start : indices[-1]])
        branch.ask([task.scoring(i - 1 - start, tokens[i]) for i in indices])
        branches.append(branch)
    return branches


def gather(
    tree: Tree, branches: Sequence[TreeBranch], keep: TreeBranch | None = None
) -> Steps[list[LogitsResult]]:
    """All the branches' results, end to end. Each but `keep` is released as its results come."""
    waiting = len(branches)
    while waiting:
        for branch in (yield):
            waiting -= 1
            if branch is not keep:
                tree.release(branch)
    return [result for branch in branches for result in branch.results]
