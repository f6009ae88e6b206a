"""The process that holds one engine, and runs the functions that the driver sends it.

Besides the engine, it and the modules of those functions may import only the standard library and
NumPy: nothing else is in every engine's environment.
"""

import signal
import sys
import time
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from benchmarks.engines import Engine, Run
from benchmarks.workloads import Prompts, Workload


class EngineError(Exception):
    """Stands for any failure in a worker, whose own types the driver may be unable to import."""


class OutOfTime(BaseException):
    """Not an Exception, which an engine might swallow."""


def timed(engine: Engine, workload: Workload, prompts: Prompts) -> tuple[float, list[int]]:
    run = _prepared(engine, workload)
    start = time.perf_counter()
    lengths = run(prompts)
    return time.perf_counter() - start, lengths


def peak_memory(_: Engine) -> int:
    """Resident bytes. Not ru_maxrss, which on Linux starts from the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def versions(_: Engine, packages: Sequence[str]) -> dict[str, str]:
    from importlib.metadata import version  # slow to import, and starts are timed

    return {package: version(package) for package in packages}


@lru_cache(maxsize=1)
def _prepared(engine: Engine, workload: Workload) -> Run:
    return engine.prepare(workload)


def _give_up(*_: object) -> NoReturn:
    raise OutOfTime


def serve() -> None:
    driver = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGALRM, _give_up)
    source, contender, threads = driver.recv()
    try:
        module = import_module(f"benchmarks.engines.{contender.engine.replace('.', '_')}")
        start = time.perf_counter()
        engine = module.Engine(source, contender, threads)
    except Exception as error:
        return driver.send(EngineError(f"{type(error).__name__}: {error}"))
    driver.send(time.perf_counter() - start)
    while True:
        function, arguments, limit = driver.recv()
        try:
            signal.setitimer(signal.ITIMER_REAL, limit or 0)
            reply = function(engine, *arguments)
        except OutOfTime as error:
            reply = error
        except Exception as error:
            reply = EngineError(f"{type(error).__name__}: {error}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        driver.send(reply)
