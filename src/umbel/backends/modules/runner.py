"""Someone's own module as a runner. It ignores the pages, and keeps the module's dense caches.

A sequence goes on from a cached one that has just its tokens so far. Any other is read afresh, so
whatever the engine forks, truncates or puts off, the answer is right.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from umbel.backends.pytorch import devices
from umbel.backends.pytorch.devices import upload
from umbel.backends.pytorch.layout import round_up
from umbel.backends.pytorch.logits import TorchLogits
from umbel.errors import OptionError, cause_of
from umbel.protocols import Batch, Limits

_CACHE_NAMES = "cache", "cache_params", "past_key_values"  # transformers' own, newest first
_Key: TypeAlias = tuple[int, ...]
_IDLE_COHORTS = 4  # that are kept though a step did not use them


class ModuleInputs(NamedTuple):
    ids: torch.Tensor  # [sequences, new tokens]
    mask: torch.Tensor  # [sequences, all tokens]: 0 for padding, which is on the left
    padded: bool
    source: torch.Tensor | None  # [sequences, tokens], for an encoder
    cache: Any  # None at step 0
    step: int
    wanted: int  # logits are needed for so many of the last positions


@dataclass(frozen=True)
class Dialect:
    """A way to call someone's module: here from ids to logits, with no cache."""

    module: Any
    last_only: bool = False  # it gives logits for the last position alone
    caches: bool = False
    chunks: bool = False  # several tokens can follow a cache at once
    pads: bool = False  # sequences of unequal length can share a call

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        """Logits, and the cache."""
        return _logits_in(self.module(call.ids)), None

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        """With `keep`, `cache` must stay as it is."""
        return None


@dataclass(frozen=True)
class Timestep(Dialect):
    masks_past: bool = True  # the mask is for cached tokens too

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        logits, caches = self.module(
            input_ids=call.ids,
            attention_mask=call.mask if self.masks_past else torch.ones_like(call.ids),
            past_caches=call.cache,
            use_cache=True,
            timestep=call.step,
        )
        return logits, caches

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        return [tuple(part[rows.to(part.device)] for part in layer) for layer in cache]


@dataclass(frozen=True)
class Transformers(Dialect):
    takes: frozenset[str] = frozenset()  # the parameters of its forward

    def __call__(self, call: ModuleInputs) -> tuple[Any, Any]:
        past, encoded = call.cache or (None, None)
        slot = next((name for name in _CACHE_NAMES if name in self.takes), _CACHE_NAMES[-1])
        arguments: dict[str, Any] = {"use_cache": self.caches, "return_dict": True}
        if past is not None:
            arguments[slot] = past
        if call.source is None:
            arguments["input_ids"] = call.ids
        elif encoded is None:
            arguments |= {"input_ids": call.source, "decoder_input_ids": call.ids}
        else:
            from transformers.modeling_outputs import BaseModelOutput  # not all take a tuple

            arguments |= {
                "encoder_outputs": BaseModelOutput(encoded),
                "decoder_input_ids": call.ids,
            }
        if call.padded:
            arguments["attention_mask"] = call.mask
        if call.padded and "position_ids" in self.takes:
            arguments["position_ids"] = (call.mask.cumsum(1) - 1).clamp(0)[:, -call.ids.shape[1] :]
        if "logits_to_keep" in self.takes:
            arguments["logits_to_keep"] = call.wanted
        output = self.module(**arguments)
        return output.logits, (output.get(slot), output.get("encoder_last_hidden_state"))

    def select(self, cache: Any, rows: torch.Tensor, *, keep: bool) -> Any:
        past, encoded = deepcopy(cache[0]) if keep else cache[0], cache[1]
        past.reorder_cache(rows)
        return past, None if encoded is None else encoded[rows.to(encoded.device)]


def parameters_of(module: Any) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(getattr(module, "forward", module)).parameters)
    except (TypeError, ValueError, RuntimeError):  # a compiled program has no signature
        return frozenset()


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


class _Need(NamedTuple):
    source: _Key
    tokens: _Key
    start: int  # what comes before it may be in a cache
    logits: list[tuple[int, int]]  # (position, row of the result)


@dataclass(eq=False)
class _Cohort:
    """Sequences that share a call, and so a cache."""

    rows: dict[tuple[_Key, _Key], int]  # by source and tokens
    padding: list[int]
    width: int
    cache: Any
    step: int


class ModuleRunner:
    # No page ever fills, so the engine counts on no shared prefix.
    limits = Limits(page_size=1 << 30, page_count=1 << 30, batch_rows=2048)

    def __init__(
        self, dialect: Dialect, threads: int | None = None, *, knows_context: bool = True
    ) -> None:
        self.dialect, self._threads, self._knows_context = dialect, threads, knows_context
        self._longest = 0  # of the sequences that the module has taken
        self._cohorts: list[_Cohort] = []

    def run(self, batch: Batch) -> TorchLogits:
        if self._threads:
            devices.use_threads(self._threads)
        groups: defaultdict[tuple[_Cohort | None, int, int], list[_Need]] = defaultdict(list)
        homes = {key: cohort for cohort in self._cohorts for key in cohort.rows}
        for need in self._needs(batch):
            home = homes.get((need.source, need.tokens[: need.start]))
            length = len(need.tokens)
            if home and (length - need.start == 1 or self.dialect.chunks):
                groups[home, length - need.start, len(need.source)].append(need)
            else:
                size = round_up(length, 4, least=64) if self.dialect.pads else length
                groups[None, size, len(need.source)].append(need)
        if not groups:
            return TorchLogits(torch.empty(0, 0))
        uses = Counter(home for home, _, _ in groups)
        self._cohorts = [cohort for cohort in self._cohorts if cohort not in uses][-_IDLE_COHORTS:]
        device = device_of(self.dialect.module)
        way_out = "It keeps its own cache, which cache_memory cannot limit: send less at once"
        with evaluating(self.dialect.module), devices.memory_for("the module", device, way_out):
            parts = [
                self._call(needs, home, device, keep=uses[home] > 1)
                for (home, _, _), needs in groups.items()
            ]
            rows = [row for needs in groups.values() for need in needs for _, row in need.logits]
            order = upload(np.argsort(rows), np.int64, parts[0].device)
            return TorchLogits(torch.cat(parts)[order])

    def _needs(self, batch: Batch) -> Iterator[_Need]:
        """A chunk of a prompt that nothing is asked about waits for the rest."""
        sequences, histories = batch.sequences, batch.histories()
        owners, positions = sequences.owners.tolist(), sequences.positions.tolist()
        wanted: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, row in enumerate(batch.logit_rows.tolist()):
            wanted[owners[row]].append((positions[row], index))
        for number, logits in wanted.items():
            (tokens, source), start = histories[number], positions[sequences.starts[number]]
            for part in ([each] for each in logits) if self.dialect.last_only else [logits]:
                yield _Need(source, tokens[: max(part)[0] + 1], start, part)

    def _call(
        self, needs: Sequence[_Need], home: _Cohort | None, device: torch.device, *, keep: bool
    ) -> torch.Tensor:
        if home:
            rows = [home.rows[need.source, need.tokens[: need.start]] for need in needs]
            ids = [need.tokens[need.start :] for need in needs]
            padding, width = [home.padding[row] for row in rows], home.width + len(ids[0])
            cache, step = home.cache, home.step + 1
            if keep or rows != list(range(len(home.padding))):
                cache = self.dialect.select(cache, upload(rows, np.int64, device), keep=keep)
        else:
            width, cache, step = max(len(need.tokens) for need in needs), None, 0
            padding = [width - len(need.tokens) for need in needs]
            ids = [(0,) * count + need.tokens for count, need in zip(padding, needs, strict=True)]
        mask = upload(np.arange(width) >= np.array(padding)[:, None], np.int64, device)
        sources = [need.source for need in needs]
        source = upload(sources, np.int64, device) if sources[0] else None
        # Counted from the end, where sequences of any length line up.
        picks = [(i, at - len(n.tokens)) for i, n in enumerate(needs) for at, _ in n.logits]
        wanted = -min(back for _, back in picks)
        new = upload(ids, np.int64, device)
        inputs = ModuleInputs(new, mask, any(padding), source, cache, step, wanted)
        with self._hinting_at_context(width):
            logits, cache = self.dialect(inputs)
        if self.dialect.caches:
            keys = {(need.source, need.tokens): row for row, need in enumerate(needs)}
            self._cohorts.append(_Cohort(keys, padding, width, cache, step))
        logits = torch.as_tensor(logits)
        sequences, backs = upload(picks, np.int64, logits.device).T
        return logits.reshape(len(needs), -1, logits.shape[-1])[sequences, backs].float()

    @contextmanager
    def _hinting_at_context(self, length: int) -> Iterator[None]:
        """Past its context a module misses a position's row, a shape or an assertion."""
        try:
            yield
        except (IndexError, RuntimeError, AssertionError, ValueError) as error:
            if self._knows_context or length <= self._longest or devices.is_out_of_memory(error):
                raise
            took = f", though it took {self._longest}" if self._longest else ""
            raise OptionError(
                f"The module failed on {length} tokens{took} ({cause_of(error)}). If its context "
                "is shorter, give that as from_torch(module, tokenizer, context_length=...)."
            ) from error
        self._longest = max(self._longest, length)


def device_of(module: Any) -> torch.device:
    is_module = isinstance(module, torch.nn.Module)
    tensors = chain(module.parameters(), module.buffers()) if is_module else ()
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """The flags are set directly, since some modules' `eval` merges weights. And inference mode
    would spoil for training any table that the module builds on its way."""
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    training = [part for part in parts if part.training]
    try:
        for part in training:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True
