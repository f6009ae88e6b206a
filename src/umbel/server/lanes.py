"""Threads for parsing, tokenising and compiling. Costly requests queue only behind their like."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

Lane: TypeAlias = Literal["ordinary", "grammars", "large", "slow grammars"]

LARGE_BODY = 2**16  # bytes
# One thread for the large bodies bounds the memory that they take while they are parsed.
_THREADS: dict[Lane, int] = {"ordinary": 8, "grammars": 2, "large": 1, "slow grammars": 1}
_lane = ContextVar[Lane]("lane", default="ordinary")


def choose(lane: Lane) -> None:
    """For the rest of this request, unless it is in a later lane already."""
    _lane.set(max(lane, _lane.get(), key=list(_THREADS).index))


def reset() -> None:
    """A connection's next request may inherit the context of its last."""
    _lane.set("ordinary")


class Lanes(ThreadPoolExecutor):
    """The event loop's default executor, so that the library's own `to_thread` follows it too."""

    def __init__(self) -> None:
        super().__init__()
        self._pools = {lane: ThreadPoolExecutor(n, f"umbel-{lane}") for lane, n in _THREADS.items()}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._pools[_lane.get()].submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """It never waits: by then no client is left for the work."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
