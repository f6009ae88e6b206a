"""The thread that owns an engine, and the way in for every other thread."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from umbel.engine.engine import Engine
from umbel.errors import UmbelError
from umbel.protocols import Draft, Method, Result, Runner

# What another thread wants done with the engine, and the futures that wait for it.
_Errand: TypeAlias = tuple[Callable[[Engine], object], Sequence[Future[Any]]]
_WAKE: _Errand = lambda _: None, ()


def check_process(process: int) -> None:
    """A child has none of its parent's threads, so it would wait for the engine for ever."""
    if os.getpid() != process:
        raise UmbelError("A model does not survive a fork. Load it in the child process.")


class EngineThread:
    def __init__(self, runner: Runner, draft: Draft | None = None) -> None:
        # SimpleQueue.put is reentrant, so finalisers may call it. None ends the thread.
        self._inbox: SimpleQueue[_Errand | None] = SimpleQueue()
        self._gate = threading.Lock()  # no request slips in after the last look at the inbox
        self._ended: str | None = None
        self._process = os.getpid()
        self._step_started: float | None = None
        # Let go at the end, and the model with it.
        self.engine: Engine | None = Engine(runner, partial(self._inbox.put, _WAKE), draft)
        self._thread = threading.Thread(target=self._serve, name="umbel-engine", daemon=True)
        self._thread.start()
        # The interpreter must not shut down under a step that has let go of the GIL.
        atexit.register(self.close)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def step_seconds(self) -> float:
        """How long the step under way has taken so far."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def submit(self, methods: Sequence[Method[Result]]) -> list[Future[Result]]:
        """Start methods together. Cancelling a future stops its method before the next step."""
        futures: list[Future[Result]] = [Future() for _ in methods]

        def add(engine: Engine) -> None:
            call = object()
            for method, future in zip(methods, futures, strict=True):
                engine.add(method, future, call)

        self._post((add, futures))
        return futures

    def between_steps(self, action: Callable[[Engine], Result]) -> Future[Result]:
        """Do something to the engine on its own thread, once the step under way has ended."""
        future: Future[Result] = Future()

        def act(engine: Engine) -> None:
            try:
                future.set_result(action(engine))
            except BaseException as error:
                future.set_exception(error)

        self._post((act, [future]))
        return future

    def stop(self) -> None:
        """Fail the requests that are left, and end after this step. Safe in a finaliser."""
        self._inbox.put(None)

    def close(self) -> None:
        """Stop, and wait for it."""
        self.stop()
        if os.getpid() == self._process and not self.is_current:
            self._thread.join()

    def _post(self, errand: _Errand) -> None:
        check_process(self._process)
        if self.is_current:
            raise UmbelError("A processor cannot call its own model, which is waiting for it.")
        with self._gate:
            if self._ended:
                raise UmbelError(self._ended)
            self._inbox.put(errand)

    def _serve(self) -> None:
        engine = self.engine
        assert engine is not None
        reason = "The model is closed. Load it again."
        try:
            while self._receive_all(engine):
                self._step_started = time.monotonic()
                engine.step()
                self._step_started = None
        except BaseException as error:
            reason = f"The engine failed with {error!r}. Load the model again."
            raise
        finally:
            with self._gate:
                self._ended = reason
            while not self._inbox.empty():
                _, futures = self._inbox.get() or (None, ())
                for future in filter(Future.set_running_or_notify_cancel, futures):
                    future.set_exception(UmbelError(reason))
            engine.shut_down(UmbelError(reason))
            self.engine = None

    def _receive_all(self, engine: Engine) -> bool:
        """Take what has arrived, and wait if there is nothing to do. False if told to end."""
        count = self._inbox.qsize() or int(not engine.busy)
        return all(self._receive(engine) for _ in range(count))

    def _receive(self, engine: Engine) -> bool:
        """Wait for one errand and act on it. False if it says to end."""
        if errand := self._inbox.get():
            errand[0](engine)
        return errand is not None
