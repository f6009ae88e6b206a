"""Scoring given continuations of one prompt, for one reading of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from umbel.decoding.prompt_reading import ask_targets, gather, read_prompt
from umbel.decoding.readings import alternatives, logprob_of
from umbel.decoding.task import Task
from umbel.protocols import Query, Reading, Steps, Tree
from umbel.results import Completion, Generation


class Given(NamedTuple):
    text: str
    tokens: list[int]
    end_token: int | None

    @property
    def targets(self) -> list[int]:
        return self.tokens if self.end_token is None else [*self.tokens, self.end_token]


def score(task: Task, continuations: Sequence[Given], tree: Tree) -> Steps[Generation]:
    tokens, top = task.prompt.tokens, task.options.top_logprobs
    last = len(tokens) - 1 - task.window.start(len(tokens))
    firsts = [Query(last, target=c.targets[0], top=top) for c in continuations if c.targets]
    prompt = yield from read_prompt(task, tree, firsts)

    asked = []
    for given in continuations:
        whole = [*tokens, *given.targets]
        rest = range(len(tokens) + 1, len(whole))
        asked.append(ask_targets(task, tree, prompt.root, whole, rest, top))
    answers = iter((yield from gather(tree, [branch for each in asked for branch in each])))
    first_readings = iter(prompt.readings)
    completions = []
    for given, branches in zip(continuations, asked, strict=True):
        readings = [next(first_readings)] if given.targets else []
        readings += [reading for _ in branches for reading in next(answers).readings]
        completions.append(_completion(task, given, readings))
    return prompt.generation(completions)


def _completion(task: Task, given: Given, readings: list[Reading]) -> Completion:
    logprobs, count = [logprob_of(reading) for reading in readings], len(given.tokens)
    top = [alternatives(reading.top, task.tokenizer) for reading in readings]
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
