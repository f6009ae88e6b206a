"""Diverse beam search (Vijayakumar et al., 2016), with the Hamming penalty."""

from collections import defaultdict

from umbel.decoding.beam_search import Group, best_distinct, candidates_for
from umbel.decoding.beams import Beams
from umbel.decoding.task import Task
from umbel.protocols import Steps, Tree
from umbel.results import Generation


def diverse_beam_search(task: Task, tree: Tree) -> Steps[Generation]:
    options, width = task.options, task.options.width or 1
    size = width // options.groups
    count = candidates_for(task, size) + width - size  # the other groups can spoil so many
    beams = Beams(task, tree, count)
    root = yield from beams.start()
    groups = [Group(task, beams, size, root) for _ in range(options.groups)]
    while any(group.running for group in groups):
        penalties: defaultdict[int, float] = defaultdict(float)
        for group in groups:
            for token in group.step(penalties):
                penalties[token] += options.diversity
        yield from beams.advance([beam for group in groups for beam in group.running])
    return beams.result(best_distinct([pair for g in groups for pair in g.finished], options.n))
