"""Fields within fields, as in `doc.title` and `choices[0]`."""

import re
from typing import Any

from umbel.errors import OptionError
from umbel.jobs.reading.json_rows import parse
from umbel.jobs.reading.rows import Unreadable, Wanted, checked, field, fold, holders

_FIRST_STEP = re.compile(r"^\.|^\[([^\]]*)\]")


def lookup(outer: object, name: str) -> Any:
    """None if it is not there. A field that has the whole name comes first."""
    for holder in holders(name):
        if (value := _item(outer, holder)) is not None:
            rest = _FIRST_STEP.sub(r"\1", name.removeprefix(holder))
            return value if holder == name else lookup(opened(value, holder), rest)
    return None


def opened(value: Any, name: str) -> Any:
    """A cell holds a structure as JSON."""
    if not isinstance(value, str):
        return value
    place = f"The {name} field"
    inside = checked({name: parse(value, place) if value.strip() else None}, place)
    if isinstance(inside, Unreadable):
        raise OptionError(inside.reason)
    return inside[name]


def provides(fields: dict[str, Any], wanted: Wanted) -> bool:
    """Whether a row has the wanted fields, good or bad."""
    own = set(map(fold, fields))

    def has(name: str) -> bool:
        try:
            return fold(name) in own or lookup(fields, name) is not None
        except OptionError:  # the row's own error will say more
            return True

    return any(all(map(has, choice)) for choice in wanted.choices)


def _item(outer: object, name: str) -> Any:
    if isinstance(outer, list):
        return outer[int(name)] if name.isdecimal() and int(name) < len(outer) else None
    return field(outer, name) if isinstance(outer, dict) else None
