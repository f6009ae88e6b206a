"""Perplexity over windows of a long text, as the transformers guide measures it."""

import math
from collections.abc import Sequence

from umbel.decoding.sampler import logprob_of
from umbel.decoding.task import Task
from umbel.protocols import LogitsRequest, Steps, Tree


def perplexity(task: Task, tree: Tree) -> Steps[float]:
    """A window at a time, so that a book needs no more cache than one."""
    tokens, length = task.prompt.tokens, task.window.length
    sums, scored, done = [], 0, 0
    for start in range(0, len(tokens), task.options.stride or length):
        first, done = max(done, start + 1), min(start + length, len(tokens))
        if first < done:
            sums.append((yield from _window(tree, tokens[start:done], first - start)))
            scored += done - first
    surprise = -math.fsum(sums) / scored
    return math.exp(surprise) if surprise < 709 else math.inf


def _window(tree: Tree, tokens: Sequence[int], first: int) -> Steps[float]:
    """The summed log-probability of `tokens[first:]`."""
    branch = tree.plant(tokens, use_cache=False)
    branch.ask([LogitsRequest(i - 1, target=tokens[i]) for i in range(first, len(tokens))])
    yield
    tree.release(branch)
    return math.fsum(map(logprob_of, branch.results))
