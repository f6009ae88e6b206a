"""A `LanguageModel` whose weights may change between calls."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack
from weakref import WeakSet

from umbel.api.arguments import GenerateArgs
from umbel.api.branch import Branch, Snapshot
from umbel.api.info import describe
from umbel.api.language_model import LanguageModel
from umbel.api.preparation import Call
from umbel.api.prompts import AnyPrompts
from umbel.api.stream import Start, Stream
from umbel.backends.pytorch.runner import TorchRunner
from umbel.decoding.task import Prompt
from umbel.engine.thread import EngineThread
from umbel.errors import CheckpointError, UmbelError
from umbel.live.module import LiveModule
from umbel.protocols import Lease, Runner


class LiveModel(LanguageModel):
    def __init__(self, live: LiveModule) -> None:
        self._live, self._following = live, threading.RLock()
        self._seen: list[object] | None = live.fingerprint()
        self._current: WeakSet[Lease] = WeakSet()  # of branches whose logits are of these weights
        known = live.recognised()
        checkpoint = known or live.opaque()
        loaded = live.start(checkpoint) if known else live.start_itself(checkpoint)
        self._architecture = checkpoint.architecture
        info = describe(live.name, checkpoint, live.settings, loaded)
        super().__init__(checkpoint, loaded.runner, info)

    def refresh(self) -> None:
        """Read the module's weights again, and forget all that was computed from them."""
        self._follow(always=True)

    def stream(self, prompt: AnyPrompts = "", **options: Unpack[GenerateArgs]) -> Stream:
        return _LiveStream(partial(self._start, prompt, options), self._thread)

    def advance(
        self, branches: Sequence[Branch], tokens: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        self._follow()
        # The first token's log-probability comes from the logits that its branch holds.
        given = branches if isinstance(branches, Sequence) else ()
        prompts = {b: b._state(self).prompt for b in given if isinstance(b, Branch)}
        stale = [branch for branch, prompt in prompts.items() if prompt.lease not in self._current]
        fresh = self._extend([(prompts[branch], []) for branch in stale]) if stale else []
        for branch, (snapshot, _) in zip(stale, fresh, strict=True):
            branch._snapshot = branch._snapshot and snapshot
        return super().advance(branches, tokens)

    def _call(self, method: str, prompt: object, options: Mapping[str, Any]) -> Call:
        call = super()._call(method, prompt, options)
        self._follow()
        return call

    def _extend(self, work: list[tuple[Prompt, list[int]]]) -> list[tuple[Snapshot, list[float]]]:
        current, done = self._current, super()._extend(work)
        current.update(snapshot.prompt.lease for snapshot, _ in done if snapshot.prompt.lease)
        return done

    def _follow(self, *, always: bool = False) -> None:
        if self._thread.is_current:
            return  # a processor may call `encode`, while another thread waits for the engine
        with self._following:
            now = self._live.fingerprint()
            if now == self._seen and not always:
                return
            if (engine := self._thread.engine) is None:
                raise UmbelError("The model is closed. Call from_torch again.")
            self._seen = None  # until it has worked
            renew = self._renewal(engine.runner)
            self._thread.between_steps(lambda engine: engine.swap_runner(renew)).result()
            self._seen, self._current = now, WeakSet()

    def _renewal(self, runner: Runner) -> Callable[[], Runner]:
        """What the engine's thread calls for a runner on the new weights."""
        live = self._live
        known = live.recognised()
        checkpoint = known or live.opaque()
        if known is None:
            loaded = live.start_itself(checkpoint)
        elif replace(known.architecture, tied=self._architecture.tied) != self._architecture:
            raise CheckpointError(f"{live.name}'s shape has changed. Call from_torch again.")
        elif isinstance(runner, TorchRunner) and known.architecture == self._architecture:
            return partial(live.reload, runner, known)  # which keeps its pool and what it compiled
        else:
            loaded = live.start(known, dtype=self.info.dtype, cache_memory=self.info.cache_bytes)
        self._architecture = checkpoint.architecture
        self.info = describe(live.name, checkpoint, live.settings, loaded)
        return lambda: loaded.runner


class _LiveStream(Stream):
    """Closing it waits for the step under way, which may have the module in eval mode."""

    def __init__(self, start: Start, thread: EngineThread) -> None:
        super().__init__(start)
        self._thread = thread

    def close(self) -> None:
        super().close()
        with suppress(UmbelError):  # the model is closed, or this is the engine's own thread
            self._thread.between_steps(lambda _: None).result()
