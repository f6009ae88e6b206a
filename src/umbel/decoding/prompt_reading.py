"""Reading a prompt, and scoring given tokens: what every method starts with."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from umbel.decoding.sampler import logprob_of
from umbel.decoding.task import Task
from umbel.protocols import LogitsRequest, LogitsResult, Steps, Tree, TreeBranch
from umbel.results import Alternative, Completion, Generation

_TOKENS_AT_ONCE = 2**12


class ReadPrompt(NamedTuple):
    task: Task
    root: TreeBranch
    results: list[LogitsResult]
    cached_tokens: int
    logprobs: list[float | None] | None
    top_logprobs: list[list[Alternative] | None] | None

    def generation(self, completions: list[Completion]) -> Generation:
        prompt, rest = self.task.prompt, (self.cached_tokens, self.logprobs, self.top_logprobs)
        return Generation(prompt.given, completions, self.task.seed, *rest, prompt.healed_token)


def read_prompt(task: Task, tree: Tree, requests: Sequence[LogitsRequest]) -> Steps[ReadPrompt]:
    """Get the results of `requests`, for the prompt's last position, and score it if asked."""
    tokens, start = task.prompt.tokens, task.window.start(len(task.prompt.tokens))
    root = task.prompt.root(tree, use_cache=task.options.use_cache)
    if start:
        root.restart(tokens[start:])
    is_scored = task.options.prompt_logprobs
    scored = range(1, len(tokens) if is_scored else 1)
    # A prompt longer than the context has tokens that earlier windows must score.
    own = scored[bisect_left(scored, start, key=task.window.start) :]
    earlier = spans_of(task, tokens, scored[: len(scored) - len(own)])
    results = yield from score_spans(task, tree, root, earlier)
    if asked := [*(task.scoring(i - 1 - start, tokens[i]) for i in own), *requests]:
        root.ask(asked)
        yield
        results += root.results
    logprobs = [None, *map(logprob_of, results[: len(scored)])]
    tops = yield from alternatives_of(task, tree, results[: len(scored)])
    scores = (logprobs, None if tops is None else [None, *tops]) if is_scored else (None, None)
    return ReadPrompt(task, root, results[len(scored) :], root.cached_tokens * bool(asked), *scores)


def alternatives_of(
    task: Task, tree: Tree, results: Sequence[LogitsResult]
) -> Steps[list[list[Alternative]] | None]:
    """None unless they were asked for. Spelling them out for a long text takes seconds."""
    if not task.options.top_logprobs:
        return None
    tops = []
    for result in results:
        tops.append(task.alternatives(result.top))
        yield from tree.pause()
    return tops


class Span(NamedTuple):
    """Tokens to score in one window: `tokens[i]` for each of the `targets`."""

    tokens: Sequence[int]  # the prompt, and then any continuation
    start: int  # of the window
    targets: Sequence[int]


def spans_of(task: Task, tokens: Sequence[int], targets: range) -> Iterator[Span]:
    return (
        Span(tokens, start, list(group)) for start, group in groupby(targets, task.window.start)
    )


def score_spans(
    task: Task, tree: Tree, root: TreeBranch, spans: Iterator[Span]
) -> Steps[list[LogitsResult]]:
    """Their results, end to end. Each takes a fork of `root`, and only some at a time, since a
    long text can have a window for each of its tokens."""
    prompt, results = len(task.prompt.tokens), list[list[LogitsResult]]()
    waiting: dict[TreeBranch, tuple[int, int]] = {}  # its place in `results`, and its own tokens
    room = _TOKENS_AT_ONCE
    while True:
        while room > 0 and (span := next(spans, None)):
            (tokens, start, targets), branch = span, tree.fork(root)
            if start == task.window.start(prompt):
                branch.extend(own := tokens[prompt : targets[-1]])
            else:
                branch.restart(own := tokens[start : targets[-1]])
            branch.ask([task.scoring(i - 1 - start, tokens[i]) for i in targets])
            waiting[branch], room = (len(results), len(own)), room - len(own)
            results.append([])
            yield from tree.pause()
        if not waiting:
            return list(chain.from_iterable(results))
        for branch in (yield):
            place, length = waiting.pop(branch)
            results[place], room = branch.results, room + length
            tree.release(branch)
