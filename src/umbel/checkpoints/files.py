"""Reading a checkpoint's text and JSON files, however an editor saved them."""

import json
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from umbel.errors import CheckpointError, UnsupportedError


class Fields(BaseModel):
    """The fields of a JSON file that matter here."""

    model_config = ConfigDict(
        extra="ignore",
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),  # pydantic 2.9 warns about a field such as model_type
    )
    _given: Any = None

    @property
    def raw(self) -> dict[str, Any]:
        """As the file has them, less the extra ones that a subclass has found harmless."""
        return {k: v for k, v in self._given.items() if k not in (self.model_extra or ())}


SomeFields = TypeVar("SomeFields", bound=Fields)


def is_there(path: Path) -> bool:
    """A link to nothing counts, so that reading it fails. It stands for a file that was lost."""
    return path.is_symlink() or path.is_file()


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        state = f"links to {path.readlink()}, which is" if path.is_symlink() else "is"
        raise CheckpointError(f"{path} {state} missing. Copy or download it again.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:  # an index can name anything
        raise CheckpointError(f"{path} cannot be a file's name. Repair what names it.") from None
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run git lfs pull.")
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Repair it, or download it again."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
    return value


def read_fields(path: Path, kind: type[SomeFields]) -> SomeFields:
    """A file that does not exist gives the defaults."""
    return parse_fields(read_json(path) if is_there(path) else {}, kind, path)


def parse_fields(values: object, kind: type[SomeFields], origin: Path) -> SomeFields:
    try:
        fields = kind.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=_is_unsupported)  # damage comes first
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "missing":
            reason = f"{problem['loc'][-1]} is missing"
        elif problem["loc"]:
            reason = f"{problem['loc'][0]} has {reprlib.repr(problem['input'])}, but {reason}"
        message = f"Umbel cannot run {origin}: {reason}."
        if _is_unsupported(problem) and problem["loc"]:
            what = f"{reprlib.repr(problem['input'])} in {problem['loc'][0]}"
            raise UnsupportedError(message, f"Umbel does not implement {what}") from None
        raise CheckpointError(message) from None
    fields._given = values
    return fields


def _is_unsupported(problem: Mapping[str, Any]) -> bool:
    """A name outside those that are implemented, such as an activation's.

    transformers implements such a name or fails on it. A switch it might ignore, so none counts.
    """
    if problem["type"] != "literal_error":
        return False
    return isinstance(problem["input"], str) and problem["ctx"]["expected"].startswith("'")


def some(names: Collection[str], shown: int = 3) -> str:
    """The start of a list, for a message."""
    start = ", ".join(list(names)[:shown])
    return start if len(names) <= shown else f"{start} and {len(names) - shown} more"
