"""Engines timed in turn on one workload."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from benchmarks.driver import Bench
from benchmarks.engines import TITLES, Contender
from benchmarks.install import log
from benchmarks.worker import EngineError, OutOfTime
from benchmarks.workloads import Workload

# A peer this far behind the fastest, after one run and after two, cannot owe the gap to noise.
_MARGINS = 1.5, 1.1
_LEAST_LIMIT = 6.0  # seconds: stopping a peer sooner would save little, and lose its figure


@dataclass
class Outcome:
    contender: Contender
    seconds: list[float] = field(default_factory=list)
    stopped_after: float | None = None
    failed: bool = False

    @property
    def median(self) -> float:
        """Infinite if it did not finish."""
        return statistics.median(self.seconds) if self.seconds and not self.failed else math.inf


@dataclass
class Race:
    outcomes: list[Outcome]

    @classmethod
    def run(
        cls, bench: Bench, workload: Workload, contenders: Sequence[Contender], runs: int
    ) -> Self:
        """Take turns, run by run. The fastest peer so far sets a time limit for the others."""
        race = cls([Outcome(contender) for contender in contenders])
        for run in range(runs):
            rehearsal, prompts = bench.prompts(workload.shortened()), bench.prompts(workload)
            for outcome in race.outcomes:
                if run and not race._runs_again(outcome):
                    continue
                limit = None if run else race._limit(outcome, bench.flags.patience)
                try:
                    worker = bench.worker(outcome.contender, workload.model)
                    # Every time, since a suspended process may have lost its mapped weights.
                    worker.time(workload.shortened(), rehearsal)
                    outcome.seconds.append(round(worker.time(workload, prompts, limit), 4))
                    log(f"  {outcome.contender}: {outcome.seconds[-1]:.3f} s")
                except OutOfTime:
                    outcome.stopped_after = limit
                    log(f"  {outcome.contender}: stopped after {limit:.1f} s")
                except EngineError as error:
                    outcome.failed = True
                    log(f"  {outcome.contender} failed: {error}")
        return race

    def _runs_again(self, outcome: Outcome) -> bool:
        if outcome.median == math.inf:
            return False
        leader = self.fastest_peer
        if outcome.contender.engine == "umbel" or not leader:
            return True
        margin = _MARGINS[min(len(outcome.seconds), len(_MARGINS)) - 1]
        return min(outcome.seconds) <= margin * leader.median

    def _limit(self, outcome: Outcome, patience: float) -> float | None:
        leader = self.fastest_peer
        if outcome.contender.engine == "umbel" or not leader or patience == math.inf:
            return None
        return max(patience * leader.median, _LEAST_LIMIT)

    @classmethod
    def parse(cls, data: list[dict[str, Any]]) -> Self:
        outcomes = [Outcome(**each) for each in data]
        for outcome in outcomes:
            outcome.contender = Contender(*outcome.contender)  # JSON made a list of it
        return cls(outcomes)

    def dump(self) -> list[dict[str, Any]]:
        return [asdict(outcome) for outcome in self.outcomes]

    def fastest(self, *engines: str) -> Outcome | None:
        """Among those that finished."""
        entered = (o for o in self.outcomes if o.contender.engine in engines)
        return min(
            (o for o in entered if o.median < math.inf), key=lambda o: o.median, default=None
        )

    @property
    def fastest_peer(self) -> Outcome | None:
        return self.fastest(*(TITLES.keys() - {"umbel"}))

    @property
    def ratio(self) -> float | None:
        ours, theirs = self.fastest("umbel"), self.fastest_peer
        return theirs.median / ours.median if ours and theirs else None

    def cell(self, engine: str) -> str:
        """An engine's best time, with the configuration that made it if several were tried."""
        own = [outcome for outcome in self.outcomes if outcome.contender.engine == engine]
        if best := self.fastest(engine):
            label = f" ({best.contender.variant or best.contender.dtype})" if len(own) > 1 else ""
            return f"{best.median:.2f} s{label}"
        if limits := [outcome.stopped_after for outcome in own if outcome.stopped_after]:
            return f"> {math.floor(min(limits) * 10) / 10} s"
        return "failed" if own else "n/a"
