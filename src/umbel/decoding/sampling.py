"""Greedy decoding and sampling: read the prompt once, then fork a branch for each sample."""

from umbel.decoding.choice import Choice
from umbel.decoding.continuation import Continuation
from umbel.decoding.draws import dead_end
from umbel.decoding.prompt_reading import read_prompt
from umbel.decoding.randomness import noise_key
from umbel.decoding.task import Task
from umbel.protocols import Branch, Reading, Steps, Tree
from umbel.results import Generation


def sample(task: Task, tree: Tree) -> Steps[Generation]:
    samples = [Continuation(task) for _ in range(task.options.n)]
    growing: dict[Branch, tuple[int, Choice]] = {}

    def next_choice(index: int) -> Choice:
        return Choice(samples[index], key=noise_key(task.seed, index, len(samples[index].tokens)))

    def grow(branch: Branch, index: int, choice: Choice, reading: Reading) -> None:
        text, drawn = samples[index], choice.candidates(reading)
        if not drawn:
            raise dead_end(task)
        token, _, logprob = drawn[0]
        text.accept(token, logprob, reading.top)
        text.report(index, branch=index)
        if text.finish_reason:
            tree.release(branch)
            return
        task.window.follow(branch, task.prompt.tokens, text.tokens)
        growing[branch] = index, (choice := next_choice(index))
        tree.ask(branch, [choice.query])

    choices = [next_choice(index) for index in range(len(samples)) if task.max_tokens]
    queries = [choice.query for choice in choices]
    shared = bool(queries) and queries[0].keep_row  # then one copy of the row serves every sample
    prompt = yield from read_prompt(task, tree, queries[:1] if shared else queries)
    for index, text in enumerate(samples):
        if choices:
            reading = prompt.readings[0 if shared else index]
            grow(tree.fork(prompt.root), index, choices[index], reading)
        else:
            text.report(index, branch=index)
    tree.release(prompt.root)
    while growing:
        for branch, (reading,), _ in (yield):
            grow(branch, *growing.pop(branch), reading)
    return prompt.generation([text.completion() for text in samples])
