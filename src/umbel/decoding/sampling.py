"""Greedy decoding and sampling: read the prompt once, then fork a branch for each sample."""

from umbel.decoding.continuation import Continuation
from umbel.decoding.draws import next_draw
from umbel.decoding.readings import logprob_of
from umbel.decoding.task import Task
from umbel.protocols import Branch, Query, Reading, Steps, Tree
from umbel.results import Generation


def sample(task: Task, tree: Tree) -> Steps[Generation]:
    options, prompt = task.options, task.prompt.tokens
    samples = [Continuation(task, index) for index in range(options.n)]
    growing: dict[Branch, Continuation] = {}

    def next_query(sample: Continuation) -> Query:
        draw = next_draw(task, sample.index, sample.tokens)
        return Query(len(prompt) + len(sample.tokens) - 1, draw, top=options.top_logprobs)

    def grow(branch: Branch, sample: Continuation, reading: Reading) -> None:
        sample.accept(reading)
        if sample.finish_reason:
            growing.pop(branch, None)
            tree.release(branch)
        else:
            growing[branch] = sample
            branch.extend(sample.tokens[-1:])
            tree.ask(branch, [next_query(sample)])

    scored = prompt[1:] if options.prompt_logprobs else ()
    queries = [Query(position, target=token) for position, token in enumerate(scored)]
    queries += [next_query(sample) for sample in samples if not sample.finish_reason]
    prompt_logprobs: list[float | None] = [None]
    cached_tokens = 0
    if queries:
        root = task.prompt.root(tree, use_cache=options.use_cache)
        tree.ask(root, queries)
        ((_, readings, cached_tokens),) = yield
        prompt_logprobs += map(logprob_of, readings[: len(scored)])
        for sample, reading in zip(samples, readings[len(scored) :], strict=False):
            grow(tree.fork(root), sample, reading)
        tree.release(root)
    while growing:
        for branch, (reading,), _ in (yield):
            grow(branch, growing[branch], reading)

    return Generation(
        prompt_tokens=list(prompt),
        completions=[sample.completion() for sample in samples],
        seed=task.seed,
        cached_tokens=cached_tokens,
        prompt_logprobs=prompt_logprobs if options.prompt_logprobs else None,
    )
