"""Checks that a draft model suits its target, and finds what its steps cost."""

import time
from concurrent.futures import Future

from umbel.checkpoints.checkpoint import Checkpoint
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.decoding.drafting import CATCHING_UP
from umbel.engine.engine import Engine
from umbel.errors import OptionError, warn
from umbel.protocols import Draft, LogitsRequest, Runner, Steps, Tree
from umbel.text.tokenizer import Tokenizer

_TRIALS = 3


def check_draft(name: str, draft: Checkpoint, target: Checkpoint) -> None:
    if isinstance(draft.saved.config, FallbackConfig):
        raise OptionError(f"draft={name!r} would run through transformers. Choose another.")
    if bool(draft.architecture.encoder) != bool(target.architecture.encoder):
        raise OptionError(f"draft={name!r}: only one of the two models has an encoder.")
    ours, theirs = target.tokenizer, draft.tokenizer
    for token in range(max(ours.size, theirs.size)):
        if _spelling(ours, token) != _spelling(theirs, token):
            spelt = (t.token_text(token) if token < t.size else None for t in (theirs, ours))
            raise OptionError(
                "draft={!r} has another vocabulary: its token {} is {!r}, and the model's is {!r}. "
                "Choose a smaller model of the same family.".format(name, token, *spelt)
            )


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    """A family's models name their spare special tokens differently, which does no harm."""
    return tokenizer.token_bytes(token) * (token < tokenizer.size and not tokenizer.is_added(token))


def describe_draft(name: str, checkpoint: Checkpoint, runner: Runner, target: Runner) -> Draft:
    model = checkpoint.architecture
    cost = _step_cost(runner, target, has_encoder=bool(model.encoder))
    if target.limits.free_rows == 1:
        warn(f"draft={name!r} is used only with speculate=N, since guesses can change bits here.")
    elif cost >= CATCHING_UP * target.limits.free_rows:
        warn(
            f"A step of draft={name!r} takes {cost:.0%} of the model's own, which is too much to "
            "risk, so it is used only with speculate=N. Choose a smaller one."
        )
    return Draft(runner, model.vocab_size, model.context_length, cost)


def _step_cost(draft: Runner, target: Runner, *, has_encoder: bool) -> float:
    """Timed, since on some devices the weights' size decides and on others the layers' number."""

    def quickest(tree: Tree) -> Steps[float]:
        branch, seconds = tree.plant([0], source=[0] * has_encoder), []
        for position in range(_TRIALS):
            started = time.perf_counter()
            branch.ask([LogitsRequest(position)])
            yield
            seconds.append(time.perf_counter() - started)
            branch.extend([0])
        return min(seconds)

    def seconds_on(runner: Runner) -> float:
        engine, future = Engine(runner), Future[float]()
        engine.add(quickest, future)
        while engine.busy:
            engine.step()
        return future.result()

    return seconds_on(draft) / seconds_on(target)
