"""File operations that survive a kill, and exclude other jobs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def open_locked(path: Path) -> BinaryIO | None:
    """Unbuffered, for appending. None if another process has it; the lock ends with its holder."""
    while True:
        file = path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):  # its last holder may just have removed it
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        file.close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` gets all that is written, or none of it. The caller must hold the job's lock."""
    draft = path.with_name(f".{path.name}.umbel-draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
