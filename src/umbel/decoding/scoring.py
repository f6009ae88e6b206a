"""Scoring given continuations of one prompt, for one reading of it."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from umbel.decoding.prompt_reading import ask_targets, gather, read_prompt
from umbel.decoding.sampler import logprob_of
from umbel.decoding.task import Task
from umbel.protocols import LogitsResult, Steps, Tree
from umbel.results import Completion, Generation


class Given(NamedTuple):
    text: str
    tokens: list[int]
    end_token: int | None

    @property
    def targets(self) -> list[int]:
        return self.tokens if self.end_token is None else [*self.tokens, self.end_token]


def score(task: Task, continuations: Sequence[Given], tree: Tree) -> Steps[Generation]:
    tokens, last = task.prompt.tokens, task.position_after(0)
    firsts = [task.scoring(last, given.targets[0]) for given in continuations if given.targets]
    prompt = yield from read_prompt(task, tree, firsts)

    asked = []
    for given in continuations:
        whole = [*tokens, *given.targets]
        asked += ask_targets(task, tree, prompt.root, whole, range(len(tokens) + 1, len(whole)))
    first, later = iter(prompt.results), iter((yield from gather(tree, asked)))
    completions = []
    for given in continuations:
        results = [next(first), *islice(later, len(given.targets) - 1)] if given.targets else []
        completions.append(_completion(task, given, results))
    return prompt.generation(completions)


def _completion(task: Task, given: Given, results: list[LogitsResult]) -> Completion:
    logprobs, count = [logprob_of(result) for result in results], len(given.tokens)
    top = [task.alternatives(result.top) for result in results]
    return Completion(
        text=given.text,
        tokens=given.tokens,
        logprobs=logprobs[:count],
        top_logprobs=top[:count] if task.options.top_logprobs else None,
        finish_reason="length" if given.end_token is None else "stop",
        end_token=given.end_token,
        end_logprob=None if given.end_token is None else logprobs[-1],
        stop_string=None,
        score=math.fsum(logprobs),
        end_top_logprobs=None if given.end_token is None else top[-1] or None,
    )
