"""Reading a prompt, and scoring given tokens: what every method starts with."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from umbel.decoding.readings import alternatives, logprob_of
from umbel.decoding.task import Task
from umbel.protocols import Answer, Branch, Query, Reading, Steps, Tree
from umbel.results import Alternative, Completion, Generation


class ReadPrompt(NamedTuple):
    task: Task
    root: Branch
    readings: list[Reading]
    cached_tokens: int
    logprobs: list[float | None] | None
    top_logprobs: list[list[Alternative] | None] | None

    def generation(self, completions: list[Completion]) -> Generation:
        prompt, scores = self.task.prompt.given, (self.logprobs, self.top_logprobs)
        return Generation(prompt, completions, self.task.seed, self.cached_tokens, *scores)


def read_prompt(task: Task, tree: Tree, queries: Sequence[Query]) -> Steps[ReadPrompt]:
    """Answer queries about the prompt's last position, and score the prompt if that is asked."""
    tokens, start = task.prompt.tokens, task.window.start(len(task.prompt.tokens))
    root = task.prompt.root(tree, use_cache=task.options.use_cache)
    if start:
        root.restart(tokens[start:])
    scored = range(1, len(tokens) if task.options.prompt_logprobs else 1)
    # A prompt longer than the context has tokens that earlier windows must score.
    own = [i for i in scored if task.window.start(i) == start]
    top = task.options.top_logprobs
    earlier = ask_targets(task, tree, root, tokens, scored[: len(scored) - len(own)], top)
    asked = [*(Query(i - 1 - start, target=tokens[i], top=top) for i in own), *queries]
    if asked:
        tree.ask(root, asked)
    answers = yield from gather(tree, [*earlier, root] if asked else earlier, keep=root)
    readings = [reading for answer in answers for reading in answer.readings]
    logprobs = [None, *map(logprob_of, readings[: len(scored)])]
    tops = [None, *(alternatives(r.top, task.tokenizer) for r in readings[: len(scored)])]
    return ReadPrompt(
        task,
        root,
        readings[len(scored) :],
        answers[-1].cached_tokens if asked else 0,
        logprobs if task.options.prompt_logprobs else None,
        tops if task.options.prompt_logprobs and top else None,
    )


def ask_targets(
    task: Task, tree: Tree, root: Branch, tokens: Sequence[int], targets: range, top: int = 0
) -> list[Branch]:
    """Ask for the log-probabilities of `tokens[i]`, on a fork of the prompt for each window."""
    branches = []
    for start, group in groupby(targets, task.window.start):
        indices, branch = list(group), tree.fork(root)
        if start == task.window.start(len(task.prompt.tokens)):
            branch.extend(tokens[len(task.prompt.tokens) : indices[-1]])
        else:
            branch.restart(tokens[start : indices[-1]])
        tree.ask(branch, [Query(i - 1 - start, target=tokens[i], top=top) for i in indices])
        branches.append(branch)
    return branches


def gather(
    tree: Tree, branches: Sequence[Branch], keep: Branch | None = None
) -> Steps[list[Answer]]:
    """Wait for all the branches' answers, releasing each but `keep` as its answer comes."""
    answers: dict[Branch, Answer] = {}
    while len(answers) < len(branches):
        for answer in (yield):
            answers[answer.branch] = answer
            if answer.branch is not keep:
                tree.release(answer.branch)
    return [answers[branch] for branch in branches]
