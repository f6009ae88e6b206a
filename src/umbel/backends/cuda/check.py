"""The check at load: a few steps on the kernels, captured and not, and on the portable operations.

It meets each variant of a kernel that the model can need, so none is left to fail to compile later.
"""

from array import array
from collections.abc import Sequence
from copy import copy
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch

from umbel.backends.cuda import planner
from umbel.backends.cuda.runner import CudaRunner
from umbel.backends.cuda.sampler_check import sampler_fault
from umbel.backends.pytorch.layout import PAGE_SIZE
from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.model.architecture import Architecture, Stack
from umbel.model.block import Scope
from umbel.model.ops import ExpertsSpec
from umbel.protocols import NO_SLOT, Batch, PageTables, Sequences, StateSlots

# How far rounding moves a model's logits varies widely, so the portable operations measure that.
_LEEWAY, _MOST_ERROR = 3, 0.25
_SHORT = 19  # tokens: more than a page, and than the smallest tile


class Verdict(NamedTuple):
    fault: str | None  # a clause, if the kernels are wrong
    bit_identical: bool
    graphs: bool


class _Stretch(NamedTuple):
    """Some positions of the one text."""

    positions: range
    pages: list[int]


def check(network: Network) -> Verdict:
    network = copy(network)  # with the same weights, and a small pool of its own
    network.model = model = _shortened(network.model)
    network.weights = copy(network.weights)
    steps, threads = _TrialSteps(model), torch.get_num_threads()

    def logits(runner: TorchRunner, *batches: Batch) -> torch.Tensor:
        return torch.stack([runner.run(batch).rows.cpu() for batch in batches])

    portable = TorchRunner(network, steps.page_count, threads)
    network.weights.widens = True  # products in float32
    expected = logits(portable, steps.prompt, steps.forks)
    network.weights.widens = False
    rounded = logits(portable, steps.prompt, steps.forks)
    del portable
    runner = CudaRunner(network, steps.page_count, threads, graphs=False, guesses=False)
    for pool in runner.pools:
        pool.fill_(torch.nan)  # it may be the memory that has the portable operations' keys
    results = [logits(runner, steps.prompt), launched := logits(runner, steps.forks)]
    usual = runner.tilings
    for tiling in usual:
        runner.tilings = (tiling,)
        results.append(logits(runner, steps.forks))
    # The capture is of other rows, so a replay that does nothing, or keeps their numbers, shows.
    runner.tilings, runner.graphs.captures = usual, not model.states
    replayed = logits(runner, steps.forks_reversed, steps.forks)[1:]

    # Rounding may tip a near-tie between experts, and that changes a row by far more.
    share = 0.75 if model.find(ExpertsSpec) else 1.0
    errors = [_error(ours[0], expected[min(i, 1)], share) for i, ours in enumerate(results)]
    usual_error = _error(rounded.flatten(0, 1), expected.flatten(0, 1), share)
    tolerance = _LEEWAY * usual_error + torch.finfo(network.weights.dtype).eps
    fault = None
    if np.isnan(error := np.max(errors)):
        fault = "their logits, or the portable operations', are not finite"
    elif error > np.fmin(tolerance, _MOST_ERROR):
        fault = f"their logits are {error:.1%} off the portable operations'"
    elif not torch.equal(replayed, launched):
        fault = "a step gives other logits when it is repeated or replayed"
    else:
        fault = sampler_fault(model.vocab_size, network.device)
    is_invariant = all(torch.equal(each, launched) for each in results)
    return Verdict(fault, is_invariant and not model.states, runner.graphs.captures)


class _TrialSteps:
    """A prompt that passes a segment's end, and then a step that computes some of it again: on
    forks, which share its pages, and from the start. All ask for the logits of the same places."""

    def __init__(self, model: Architecture) -> None:
        length, free = min(planner.SEGMENT + 12, model.context_length), count()
        short, last_page = min(_SHORT, length), (length - 1) // PAGE_SIZE * PAGE_SIZE

        def pages(tokens: int) -> list[int]:
            return list(islice(free, -(-tokens // PAGE_SIZE)))

        self._model = model
        self._text = np.random.default_rng(0).integers(model.vocab_size, size=length).tolist()
        whole, self._source = (
            _Stretch(range(length), pages(length)),
            _Stretch(range(short), pages(short)),
        )
        forks = [
            _Stretch(range(max(length - rows, last_page), length), whole.pages[:-1] + pages(1))
            for rows in (1, 1, 3)
        ]
        copies = [(whole.pages[-1], fork.pages[-1]) for fork in forks]
        again = [*forks, _Stretch(range(short), pages(short))]
        places = [position for rows in again for position in rows.positions]
        self.page_count = next(free)
        self.prompt = self._batch([whole], places, [])
        self.forks = self._batch(again, range(len(places)), copies)
        self.forks_reversed = self._batch(again[::-1], range(len(places)), copies)

    def _batch(
        self, work: list[_Stretch], logit_rows: Sequence[int], copies: list[tuple[int, int]]
    ) -> Batch:
        sequences, has_source = self._sequences(work), bool(self._model.encoder)
        nowhere = np.full(len(sequences.tokens), NO_SLOT, np.int32)
        return Batch(
            sequences,
            np.array(logit_rows, np.int32),
            np.array(copies, np.int32).reshape(-1, 2),
            list,
            self._sequences([self._source] * len(work)).tables if has_source else None,
            self._sequences([self._source]) if has_source else None,
            StateSlots(nowhere[: len(work)], nowhere) if self._model.states else None,
        )

    def _sequences(self, work: list[_Stretch]) -> Sequences:
        tables = [array("i", rows.pages) for rows in work]
        tokens = [[self._text[position] for position in rows.positions] for rows in work]
        return Sequences.of(tokens, PageTables.of([rows.positions.stop for rows in work], tables))


def _shortened(model: Architecture) -> Architecture:
    """Up to the layer after the last of a new kind. More would meet no other kernel, and would
    magnify the rounding until it could hide a fault."""

    def cut(stack: Stack) -> Stack:
        kinds, stack = [layer.at(Scope()) for layer in stack.layers], copy(stack)
        stack.layers = stack.layers[: max(map(kinds.index, kinds), default=0) + 2]
        return stack

    model = copy(model)
    model.decoder, model.encoder = cut(model.decoder), model.encoder and cut(model.encoder)
    return model


def _error(ours: torch.Tensor, theirs: torch.Tensor, share: float) -> float:
    """The relative error that this share of the rows is within. NaN unless all are finite."""
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    return float(np.quantile(errors.numpy(), share)) if errors.isfinite().all() else np.nan
