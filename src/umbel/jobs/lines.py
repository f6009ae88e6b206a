"""The output's lines: how one is written, and how many of a file's are whole."""

import json
import math
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from umbel.errors import OptionError

# JSON allows these in a string, but many readers end a line at them.
_BREAKS = {character: f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


class Tally(NamedTuple):
    rows: int = 0
    errors: int = 0
    first_error: str | None = None
    size: int = 0  # in bytes

    def plus(self, line: bytes) -> "Tally":
        failed = line.startswith(b'{"row": %d, "error"' % self.rows)
        first_error = self.first_error
        if failed and not self.errors:
            first_error = f"Row {self.rows}: {_error_in(line)}"
        return Tally(self.rows + 1, self.errors + failed, first_error, self.size + len(line))

    def is_next(self, line: bytes) -> bool:
        """Also for a line that is cut off."""
        opening = b'{"row": %d, ' % self.rows
        return opening.startswith(line[: len(opening)])


def to_line(record: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(record), ensure_ascii=False)
    for character, escape in _BREAKS.items():
        text = text.replace(character, escape)
    return f"{text}\n".encode(errors="backslashreplace")


def whole_lines(file: BinaryIO, path: Path) -> Tally:
    """Up to where a kill or a full disk cut a line off, or a power cut left a hole of zeros."""
    tally = Tally()
    for line in file:
        written, hole, _ = line.partition(b"\0")
        if not tally.is_next(written):
            raise OptionError(
                f"Line {tally.rows + 1} of {path} is not row {tally.rows}, so the file was edited. "
                "Restore it, or start again with --overwrite."
            )
        if hole or not line.endswith(b"\n"):
            break
        tally = tally.plus(line)
    return tally


def _error_in(line: bytes) -> str:
    try:
        return str(json.loads(line)["error"])
    except ValueError:
        return "Its line was edited."


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN or Infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
