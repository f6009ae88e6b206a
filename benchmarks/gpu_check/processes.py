"""Commands that end by a deadline, on `time.monotonic`'s clock."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from benchmarks import install


def run_until(deadline: float, *command: str | Path) -> tuple[int | None, str]:
    """Its status, or None if it was stopped, and all that it printed."""
    environment = install.variables(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    with TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=install.ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any children, which hold the card
            process.wait()
        output.seek(0)
        return status, output.read()
