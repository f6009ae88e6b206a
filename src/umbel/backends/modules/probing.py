"""Finds out what a module can do by calling it, and whether two runners compute the same."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from umbel.backends.modules.runner import (
    Dialect,
    ModuleInputs,
    ModuleRunner,
    Timestep,
    Transformers,
    device_of,
    evaluating,
    parameters_of,
)
from umbel.backends.pytorch.devices import is_out_of_memory
from umbel.backends.pytorch.layout import PAGE_SIZE
from umbel.backends.pytorch.network import Network, TorchRunner
from umbel.errors import CapacityError, OptionError, cause_of
from umbel.model.architecture import Architecture
from umbel.model.weights import Weights
from umbel.protocols import NO_SLOT, Batch, History, PageTables, Sequences, StateSlots

_SIGNATURES = (
    "from_torch takes a transformers model with a language-model head, a module called as "
    "module(input_ids=, attention_mask=, past_caches=, use_cache=, timestep=), or a callable from "
    "ids [batch, time] to logits [batch, time, vocabulary]. Wrap any other in such a function"
)
# How far rounding may move the logits, as a share of their spread. In 16 bits, that is about three
# times what it does to GPT-Neo 125M.
_ROUNDING = {"bfloat16": 0.15, "float16": 0.02}
_FLOAT32, _TENSOR_FLOAT32 = 2e-4, 5e-3  # training on a GPU often turns the second on
_CHECKED_TOKENS = 3 * PAGE_SIZE


def first_call(module: Any, hub_model: Any | None) -> tuple[Dialect, int]:
    """How to call it without a cache, and the size of its vocabulary."""
    takes = parameters_of(hub_model or module)
    dialect = Timestep(module) if "past_caches" in takes else Dialect(module)
    if hub_model is not None:
        dialect = Transformers(module, takes=takes)
    name = f"{getattr(module, '__name__', type(module).__name__)}({', '.join(sorted(takes)[:8])})"
    ids = torch.ones(3, 2, dtype=torch.int64, device=device_of(module))
    source = ids if hub_model is not None and hub_model.config.is_encoder_decoder else None
    try:
        with evaluating(module):
            logits = torch.as_tensor(dialect(ModuleInputs(ids, ids, False, source, None, 0, 2))[0])
    except Exception as error:
        cause = cause_of(error)
        raise OptionError(f"Cannot get logits from {name} ({cause}). {_SIGNATURES}.") from error
    if not logits.is_floating_point() or logits.shape[:-1] not in ((3, 2), (3, 1), (3,)):
        raise OptionError(
            f"For ids of shape (3, 2), {name} gave {logits.dtype} of shape {tuple(logits.shape)}. "
            f"{_SIGNATURES}."
        )
    return replace(dialect, last_only=logits.shape[:-1] != (3, 2)), logits.shape[-1]


def check_batch_first(plain: Dialect, vocab_size: int) -> None:
    """A time-major module gives logits of the right shape, but reads down the batch."""
    if isinstance(plain, Transformers):
        return
    others, past = (_moved(plain, vocab_size, at)[1, -1] for at in (np.s_[::2], np.s_[1, 0]))
    # Rounding, dropout and a scale for the whole batch move a row too, but less than its past does.
    if float(others) > max(4 * float(past), _FLOAT32):
        raise OptionError(
            "The module's logits for a sequence follow the batch's other rows, and not its own "
            "past: it seems to take ids as [time, batch]. Make it batch_first, or wrap it in a "
            "function that transposes the ids and the logits."
        )


def sees_ahead(plain: Dialect, vocab_size: int) -> bool:
    """Whether a token's logits follow the next token about as much as the one before."""
    ahead, past = (_moved(plain, vocab_size, np.s_[1, at])[1, at - 1] for at in (1, 0))
    return not plain.last_only and float(ahead) > max(float(past) / 4, _FLOAT32)


def _moved(plain: Dialect, vocab_size: int, changed: Any) -> torch.Tensor:
    """How far other ids in some places of a batch of (3, 2) move each place's logits."""
    ids = torch.full((2, 3, 2), vocab_size // 2, device=device_of(plain.module))
    ids[1][changed] -= 1
    with evaluating(plain.module):
        calls = (ModuleInputs(each, torch.ones_like(each), False, None, None, 0, 2) for each in ids)
        # Copies, since a module may write each result to the same buffer.
        before, after = (
            torch.as_tensor(plain(call)[0]).to(torch.float32, copy=True) for call in calls
        )
    return ((after - before).std(-1) / before.std(-1)).reshape(3, -1)


def with_its_cache(plain: Dialect, model: Architecture, dtype: str) -> Dialect:
    """`plain`, with each ability that leaves its logits as they were."""
    a, b = (_random_ids(model, 9, seed) for seed in (1, 2))
    source = a[:5] if model.encoder else ()

    def passes(dialect: Dialect, *steps: Sequence[tuple[tuple[int, ...], int]]) -> bool:
        runner, reference = ModuleRunner(dialect), ModuleRunner(plain)
        for step in steps:
            batch = _batch(step, source)
            try:
                if not _agree(runner.run(batch).rows, reference.run(batch).rows, dtype):
                    return False
            except Exception as error:  # a module that lacks an ability can fail in any way
                if isinstance(error, CapacityError) or is_out_of_memory(error):
                    raise
                return False
        return True

    if type(plain) is Dialect:
        return plain
    guesses = [replace(plain, caches=True)]
    if isinstance(plain, Timestep):
        guesses.append(replace(plain, caches=True, masks_past=False))
    start, forked = [(a[:4], 0), (b[:4], 0)], [(b[:5], 4), (a[:5], 4), (b[:4] + a[:1], 4)]
    dialect = next((d for d in guesses if passes(d, start, forked, [(a[:6], 5)])), plain)
    if isinstance(dialect, Transformers) and dialect.caches:
        if passes(more := replace(dialect, chunks=True), start, [(a[:8], 4), (b[:7], 4)]):
            dialect = more
        ragged = [(a[:2], 0), (b[:8], 0)], [(a[:3], 2), (b[:9], 8)]
        if not source and passes(more := replace(dialect, pads=True), *ragged):
            dialect = more
    return dialect


def computes_the_same(plain: Dialect, model: Architecture, weights: Weights, dtype: str) -> bool:
    """Whether Umbel's forward pass on `weights` gives the module's own logits."""
    tokens = _random_ids(model, min(_CHECKED_TOKENS, model.context_length), 0)
    batch = _batch([(tokens, 0)], tokens[::-1] if model.encoder else ())
    batch = batch._replace(logit_rows=batch.logit_rows[::-PAGE_SIZE])
    if model.states:
        nowhere = np.full(len(tokens), NO_SLOT, np.int32)
        batch = batch._replace(states=StateSlots(nowhere[:1], nowhere))
    network = Network(model, weights, dtype, device_of(plain.module))
    ours = TorchRunner(network, 6, torch.get_num_threads()).run(batch).rows
    theirs = ModuleRunner(plain).run(batch).rows
    diverged = ours.isnan().any() and theirs.isnan().any()  # which a request then reports
    return bool(diverged) or _agree(ours, theirs, dtype)


def _batch(sequences: Sequence[tuple[tuple[int, ...], int]], source: tuple[int, ...]) -> Batch:
    """From tokens and how many of them are cached, with logits for all the others.

    The pages have room for one sequence, which is enough for all but a module: that ignores them.
    """
    count, lengths = len(sequences), [len(tokens) for tokens, _ in sequences]
    own = PageTables.of(lengths, [array("i", [0, 1, 2])] * count)
    new = Sequences.of([tokens[start:] for tokens, start in sequences], own)
    rows = np.arange(len(new.tokens), dtype=np.int32)
    histories = [History(tokens, source) for tokens, _ in sequences]
    sources = PageTables.of([len(source)] * count, [array("i", [3, 4, 5])] * count)
    inputs = Sequences.of([source] * count, sources)
    batch = Batch(new, rows, np.empty((0, 2), np.int32), lambda: histories)
    return batch._replace(sources=sources, encode=inputs) if source else batch


def _random_ids(model: Architecture, count: int, seed: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(seed).integers(0, model.vocab_size, count).tolist())


def _agree(ours: torch.Tensor, theirs: torch.Tensor, dtype: str) -> bool:
    if ours.shape != theirs.shape:
        return False
    tolerance = _ROUNDING.get(dtype, _FLOAT32 if theirs.is_cpu else _TENSOR_FLOAT32)
    error = (ours.to(theirs.device) - theirs).std(1)
    return bool((error <= tolerance * theirs.std(1)).all())
