"""Runs a library's recursive code where it cannot overflow the stack and end the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from umbel.protocols import Result

_ALWAYS_THERE = 256 << 10  # macOS gives a thread twice this
_SETTING = threading.Lock()  # the size is a setting of the whole process


def with_stack(size: int, function: Callable[[], Result]) -> Result:
    """A stack takes memory only as it is used. RuntimeError if the system refuses it."""
    if size <= _ALWAYS_THERE:
        return function()
    with ThreadPoolExecutor(1) as pool:
        with _SETTING:
            before = threading.stack_size((size // 2**20 + 8) * 2**20)
            try:
                outcome = pool.submit(function)
            finally:
                threading.stack_size(before)
        return outcome.result()
