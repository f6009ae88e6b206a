"""Turns options and a sequence's history into its next draw."""

import math
from collections import Counter
from collections.abc import Sequence

from umbel.decoding.constraints import allowed
from umbel.decoding.continuation import Continuation
from umbel.decoding.task import Task
from umbel.errors import OptionError
from umbel.options import CONSTRAINTS
from umbel.protocols import Draw

_BANNING = ("logit_bias", "no_repeat_ngram", "processors", "min_tokens", "never_end", *CONSTRAINTS)


def next_draw(text: Continuation, key: int = 0) -> Draw:
    task, generated = text.task, text.tokens
    options = task.options
    bias = list(options.logit_bias.items())
    if options.presence_penalty or options.frequency_penalty:
        bias += [
            (token, -options.presence_penalty - count * options.frequency_penalty)
            for token, count in Counter(generated).items()
        ]
    if options.no_repeat_ngram:
        repeats = _repeats([*task.prompt.tokens, *generated], options.no_repeat_ngram)
        bias += [(token, -math.inf) for token in repeats]
    if options.never_end or len(generated) < options.min_tokens:
        bias += [(token, -math.inf) for token in task.end_tokens]
    return Draw(
        key=key,
        temperature=options.effective_temperature,
        top_k=_top_k(task),
        top_p=options.top_p or 1.0,
        min_p=options.min_p,
        penalised=(*task.prompt.tokens, *generated) if options.repetition_penalty != 1 else (),
        penalty=options.repetition_penalty,
        bias=bias,
        allowed=allowed(text.constraint, task.end_tokens) if text.constraint else task.spellable,
    )


def dead_end(task: Task) -> OptionError:
    causes = " and ".join(name for name in task.options.in_use if name in _BANNING)
    return OptionError(f"Every token is banned by {causes}. Loosen that, so that one is left.")


def _top_k(task: Task) -> int:
    # Rounded first, so that a tenth of 50,000 is not 5,001.
    share = math.ceil(round((task.options.top_fraction or 1) * task.vocab_size, 6))
    return max(min(task.options.top_k, share) if task.options.top_k > 0 else share, 1)


def _repeats(tokens: Sequence[int], size: int) -> set[int]:
    """The tokens that would complete a run of `size` that is already there."""
    if size == 1:
        return set(tokens)
    tail = tokens[1 - size :]
    ends = (end for end in range(size - 1, len(tokens)) if tokens[end - 1] == tail[-1])
    return {tokens[end] for end in ends if tokens[end - size + 1 : end] == tail}
