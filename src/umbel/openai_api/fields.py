"""A request's fields: checking their names and types, and refusing one by name."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ValidationError

from umbel.errors import OptionError

Json: TypeAlias = dict[str, Any]


class FieldError(OptionError):
    """`param` and `code` are those of OpenAI's error object."""

    def __init__(self, param: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class RequestBody(BaseModel, strict=True):
    """The fields that an endpoint reads itself."""

    model: str = ""  # any name is served

    @classmethod
    def parse(cls, fields: Mapping[str, Any], others: Collection[str] = ()) -> Self:
        """Null means unset. A field that is neither one of these nor of `others` is refused."""
        given, known = without_nulls(fields), [*cls.model_fields, *others]
        for name in sorted(given.keys() - known):
            name = name[:80]
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else "Leave it out."
            raise FieldError(name, f"{name} is not a field here. {hint}", "unknown_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            reason = re.sub(r"^Input | or instance of \w+", "", problem["msg"])
            reason = "is required" if problem["type"] == "missing" else reason
            raise FieldError(name, f"{name} {reason}.") from None
