"""The requests that one call started. They succeed or stop together."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def gather(futures: Sequence[Future[Any]], *, as_list: bool = True) -> Future[Any]:
    """A future of all the results, or of the first error. Cancelling it cancels the requests."""
    outcome: Future[Any] = Future()
    # Emptied at the end. A reference cycle would hold the results, and their leases, for too long.
    live = [(outcome, futures)]
    unfinished = len(futures)
    lock = threading.Lock()

    def request_ended(future: Future[Any]) -> None:
        nonlocal unfinished
        if future.cancelled():
            return
        error = future.exception()
        with lock:
            unfinished -= error is None
            complete = unfinished == 0
        for whole, parts in live.copy():
            with suppress(InvalidStateError):  # it has just failed or been cancelled
                if error:
                    whole.set_exception(error)
                elif complete:
                    results = [part.result() for part in parts]
                    whole.set_result(results if as_list else results[0])

    def cancel_the_rest(whole: Future[Any]) -> None:
        for part in live.pop()[1]:
            part.cancel()
        if whole.cancelled():  # `wait` and `as_completed` hear of it only through this call
            whole.set_running_or_notify_cancel()

    if not futures:
        outcome.set_result([])
    outcome.add_done_callback(cancel_the_rest)
    for future in futures:
        future.add_done_callback(request_ended)
    return outcome


def wait(outcome: Future[Any]) -> Any:
    try:
        return outcome.result()
    finally:
        outcome.cancel()  # after Ctrl-C
