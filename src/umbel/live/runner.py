"""Someone's own module as a runner. It ignores the pages, and keeps the module's dense caches.

A sequence goes on from a cached one that has just its tokens so far. Any other is read afresh, so
whatever the engine forks, truncates or puts off, the answer is right.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from umbel.backends.pytorch import devices
from umbel.backends.pytorch.devices import upload
from umbel.backends.pytorch.logits import TorchLogits
from umbel.backends.pytorch.tiling import round_up
from umbel.live.dialects import Dialect, ModuleInputs
from umbel.protocols import Batch, Limits

_Key: TypeAlias = tuple[int, ...]
_IDLE_COHORTS = 4  # that are kept though a step did not use them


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

    def __init__(self, dialect: Dialect, threads: int | None = None) -> None:
        self.dialect, self._threads = dialect, threads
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
            return TorchLogits(
                torch.cat(parts)[upload(np.argsort(rows), np.int64, parts[0].device)]
            )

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
        source = (
            upload([need.source for need in needs], np.int64, device) if needs[0].source else None
        )
        # Counted from the end, where sequences of any length line up.
        picks = [(i, at - len(n.tokens)) for i, n in enumerate(needs) for at, _ in n.logits]
        wanted = -min(back for _, back in picks)
        call = ModuleInputs(
            upload(ids, np.int64, device), mask, any(padding), source, cache, step, wanted
        )
        logits, cache = self.dialect(call)
        if self.dialect.caches:
            keys = {(need.source, need.tokens): row for row, need in enumerate(needs)}
            self._cohorts.append(_Cohort(keys, padding, width, cache, step))
        logits = torch.as_tensor(logits)
        sequences, backs = upload(picks, np.int64, logits.device).T
        return logits.reshape(len(needs), -1, logits.shape[-1])[sequences, backs].float()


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
