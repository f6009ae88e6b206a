"""Turns options and a sequence's history into its next draw."""

import math
from collections import Counter
from collections.abc import Sequence

from umbel.decoding.randomness import noise_key
from umbel.decoding.task import Task
from umbel.protocols import Draw


def next_draw(task: Task, sample: int, generated: Sequence[int]) -> Draw:
    options = task.options
    bias = list(options.logit_bias.items())
    if options.presence_penalty or options.frequency_penalty:
        bias += [
            (token, -options.presence_penalty - count * options.frequency_penalty)
            for token, count in Counter(generated).items()
        ]
    if options.never_end or len(generated) < options.min_tokens:
        bias += [(token, -math.inf) for token in task.end_tokens]
    return Draw(
        key=noise_key(task.seed, sample, len(generated)),
        temperature=options.effective_temperature,
        top_k=min(max(options.top_k, 0), task.vocab_size),
        top_p=options.top_p or 1.0,
        min_p=options.min_p,
        penalised=(*task.prompt.tokens, *generated) if options.repetition_penalty != 1 else (),
        penalty=options.repetition_penalty,
        bias=bias,
        allowed=task.spellable,
    )
