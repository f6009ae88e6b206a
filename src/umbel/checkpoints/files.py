"""Reading a checkpoint's text and JSON files, however an editor saved them."""

import json
import reprlib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from umbel.errors import CheckpointError


class Fields(BaseModel):
    """The fields of a JSON file that matter here."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)


SomeFields = TypeVar("SomeFields", bound=Fields)


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Repair it, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
    return value


def read_fields(path: Path, kind: type[SomeFields]) -> SomeFields:
    """A file that does not exist gives the defaults."""
    try:
        return kind.model_validate(read_json(path) if path.is_file() else {})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "missing":
            reason = f"{problem['loc'][-1]} is missing"
        elif problem["loc"]:
            reason = f"{problem['loc'][0]} has {reprlib.repr(problem['input'])}, but {reason}"
        raise CheckpointError(f"Umbel cannot run {path}: {reason}.") from None
