"""A request's body as checked fields."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from umbel.server.errors import HttpError, bad_field
from umbel.server.settings import MAX_JSON_DEPTH

Json: TypeAlias = dict[str, Any]


def parse_body(body: bytes | bytearray) -> Json:
    """NaN is let through, so that the field that holds it is refused by name."""
    too_deep = HttpError(400, f"The JSON nests deeper than the limit of {MAX_JSON_DEPTH} levels.")
    try:
        fields = from_json(body, cache_strings=False)  # unlike json, it refuses lone surrogates
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The body should be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return fields


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Fields(BaseModel):
    """The fields that an endpoint reads itself."""

    model_config = ConfigDict(strict=True, frozen=True)

    model: str = ""  # any name is served

    @classmethod
    def parse(cls, fields: Mapping[str, Any], others: Collection[str] = ()) -> Self:
        """Null means unset. A field that is neither one of these nor of `others` is refused."""
        given, known = without_nulls(fields), [*cls.model_fields, *others]
        for name in given.keys() - set(known):
            name = name[:80]
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else "Leave it out."
            raise bad_field(name, f"{name} is not a field here. {hint}", "unknown_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            reason = re.sub(r"^Input | or instance of \w+", "", problem["msg"])
            reason = "is required" if problem["type"] == "missing" else reason
            raise bad_field(name, f"{name} {reason}.") from None


def check_limit(name: str, amount: object, limit: int, what: str = "") -> None:
    """An amount that is no integer is left for the library to refuse."""
    if isinstance(amount, int) and amount > limit:
        subject = f"{name} has {amount:,} {what}" if what else f"{name} is {amount:,}"
        raise bad_field(name, f"{subject}, above this server's limit of {limit:,}.", "over_limit")
