"""The log-probabilities of given tokens: continuations, a whole text, or a user's own branch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from umbel.decoding.prompt_reading import alternatives_of, read_prompt, score_spans, spans_of
from umbel.decoding.sampler import check_finite, logprob_of
from umbel.decoding.task import Prompt, Task
from umbel.protocols import LogitsRequest, LogitsResult, Row, SamplingParams, Steps, Tree
from umbel.results import Completion, Generation

_WHOLE_ROW = SamplingParams(keep_row=True)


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

    wholes = ([*tokens, *given.targets] for given in continuations)
    spans = (s for w in wholes for s in spans_of(task, w, range(len(tokens) + 1, len(w))))
    first, later = (
        iter(prompt.results),
        iter((yield from score_spans(task, tree, prompt.root, spans))),
    )
    completions = []
    for given in continuations:
        results = [next(first), *islice(later, len(given.targets) - 1)] if given.targets else []
        completions.append((yield from _completion(task, tree, given, results)))
    return prompt.generation(completions)


def _completion(
    task: Task, tree: Tree, given: Given, results: list[LogitsResult]
) -> Steps[Completion]:
    logprobs, count = [logprob_of(result) for result in results], len(given.tokens)
    top = yield from alternatives_of(task, tree, results)
    return Completion(
        text=given.text,
        tokens=given.tokens,
        logprobs=logprobs[:count],
        top_logprobs=top and top[:count],
        finish_reason="length" if given.end_token is None else "stop",
        end_token=given.end_token,
        end_logprob=None if given.end_token is None else logprobs[-1],
        stop_string=None,
        score=math.fsum(logprobs),
        end_top_logprobs=top[-1] if top and given.end_token is not None else None,
        content=given.text,
    )


def perplexity(task: Task, tree: Tree) -> Steps[float]:
    """A window at a time, so that a book needs no more cache than one."""
    tokens, length = task.prompt.tokens, task.window.length
    sums, scored, done = [], 0, 0
    for start in range(0, len(tokens), task.options.stride or length):
        first, done = max(done, start + 1), min(start + length, len(tokens))
        if first < done:
            sums.append((yield from _window(task, tree, tokens[start:done], first - start)))
            scored += done - first
    surprise = -math.fsum(sums) / scored
    return math.exp(surprise) if surprise < 709 else math.inf


def _window(task: Task, tree: Tree, tokens: Sequence[int], first: int) -> Steps[float]:
    """The summed log-probability of `tokens[first:]`."""
    branch = tree.plant(tokens, use_cache=False, adapter=task.prompt.adapter)
    branch.ask([LogitsRequest(i - 1, target=tokens[i]) for i in range(first, len(tokens))])
    yield
    tree.release(branch)
    return math.fsum(map(logprob_of, branch.results))


class Snapshot(NamedTuple):
    """A user's branch at one moment. It never changes, so forks and running requests share it.

    The engine gets the pages back when the last of them lets go.
    """

    prompt: Prompt
    logits: Row  # for the next token
    log_normaliser: float


def extend(
    prompt: Prompt, tokens: Sequence[int], tree: Tree
) -> Steps[tuple[Snapshot, list[float]]]:
    """Also scores the tokens after the first. The prompt's own branch is left as it was."""
    branch = prompt.root(tree)
    branch.extend(tokens)
    targets = enumerate(tokens[1:], len(prompt.tokens))
    requests = [LogitsRequest(position, target=token) for position, token in targets]
    branch.ask([*requests, LogitsRequest(branch.length - 1, _WHOLE_ROW)])
    yield
    *scored, last = branch.results
    check_finite(last)
    assert last.row is not None
    logprobs = [logprob_of(result) for result in scored]
    longer = replace(prompt, tokens=(*prompt.tokens, *tokens), lease=tree.keep(branch))
    return Snapshot(longer, last.row, last.log_normaliser), logprobs
