"""A look at a running engine."""

from dataclasses import dataclass

from umbel.engine.thread import EngineThread
from umbel.errors import UmbelError


@dataclass(frozen=True)
class Statistics:
    """Taken without stopping the engine, so while it works the figures may be a step apart."""

    running: int  # prompts
    waiting: int
    page_size: int  # tokens
    held_pages: int  # in use by a request or a branch
    cached_pages: int  # kept for a later prompt with the same start, until the room is needed
    free_pages: int


def statistics_of(thread: EngineThread) -> Statistics:
    if (engine := thread.engine) is None:
        raise UmbelError("The model is closed. Load it again.")
    runner = getattr(engine, "runner", None)  # which an engine that is ending lets go of
    if failure := getattr(runner, "failure", None):  # one that is split over ranks can lose one
        raise UmbelError(failure)
    pages = engine.pool.counts
    return Statistics(
        running=sum(not request.ended for request in engine.running),
        waiting=engine.waiting,
        page_size=engine.pool.page_size,
        held_pages=pages.held,
        cached_pages=pages.cached,
        free_pages=pages.free,
    )
