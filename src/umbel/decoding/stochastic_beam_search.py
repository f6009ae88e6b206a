"""Stochastic beam search (Kool et al., 2019): samples of whole sequences, without replacement.

Every sequence has a Gumbel-perturbed log-probability, and the `n` highest are the sample. A
prefix's value is the highest below it, so `n` beams find them exactly.
"""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np

from umbel.decoding.beams import Beam, Beams, per_length
from umbel.decoding.randomness import gumbel_noise
from umbel.decoding.task import Task
from umbel.protocols import Candidate, Steps, Tree
from umbel.results import Generation


def stochastic_beam_search(task: Task, tree: Tree) -> Steps[Generation]:
    n = task.options.n
    beams = Beams(task, tree, n)
    root = yield from beams.start()
    kept = {root: 0.0}  # best first, each with its log-probability under the sampling options
    while not all(beam.text.finish_reason for beam in kept):
        ranked = heapq.merge(*(_successors(b, p) for b, p in kept.items()), key=lambda s: -s[0])
        before, kept = kept, {}
        for value, parent, candidate in islice(ranked, n):
            if candidate is None:
                kept[parent] = before[parent]
                continue
            token, perturbed, raw = candidate
            logprob = perturbed - gumbel_noise(parent.key, np.array([token])).item()
            kept[(yield from beams.child(parent, token, raw, value))] = before[parent] + logprob
        yield from beams.advance([beam for beam in kept if not beam.text.finish_reason])

    penalty = task.options.length_penalty
    return beams.result([(b, per_length(b.text.score, b.text.steps, penalty)) for b in kept])


def _successors(beam: Beam, logprob: float) -> Iterator[tuple[float, Beam, Candidate | None]]:
    """Its children's values, shifted so that the highest equals its own. An ended beam stays."""
    if beam.text.finish_reason:
        yield beam.value, beam, None
    for candidate in beam.candidates:
        own, highest = candidate[1], beam.candidates[0][1]
        # exp(-value) = exp(-beam.value) + exp(-own) - exp(-highest), kept in logarithms.
        with np.errstate(divide="ignore"):
            excess = np.log(-np.expm1(own - highest)) - logprob - own
        yield -float(np.logaddexp(-beam.value, excess)), beam, candidate
