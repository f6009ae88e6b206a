"""What a JSON schema lets a value be, for formats whose arguments are not JSON."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from umbel.errors import OptionError
from umbel.schemas import JSON_TYPES, Schema, referred

_MOST_STEPS = 2000  # a few references can stand for endless alternatives


def kinds(schema: Schema | bool, root: Schema) -> list[Schema]:
    """Its alternatives. Each has one `type` and no `$ref` or union at the top, and a `const` has
    become an `enum`."""
    steps = list(islice(_walk(schema, root), _MOST_STEPS))
    if len(steps) == _MOST_STEPS:
        raise OptionError(
            f"tools has a schema with about {_MOST_STEPS} alternatives for one value or more, or "
            "one that only refers to itself. Simplify it."
        )
    return [step for step in steps if step is not None]


def type_of(value: Any) -> str:
    return JSON_TYPES[type(value)]


def _walk(start: Schema | bool, root: Schema) -> Iterator[Schema | None]:
    """None stands for a step that found nothing yet."""
    waiting = [_both({}, start)]
    while waiting:
        yield None
        schema = waiting.pop()
        if "$ref" in schema:
            waiting.append(_both(schema, _referred(schema.pop("$ref"), root)))
        elif parts := schema.pop("allOf", None):
            waiting.append(_both(schema | {"allOf": parts[1:]}, parts[0]))
        elif parts := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            waiting += [_both(schema, part) for part in reversed(parts)]
        else:
            yield from _by_type(schema)


def _by_type(schema: dict[str, Any]) -> Iterator[Schema]:
    types = schema.get("type", list(JSON_TYPES.values()))
    types = [types] if isinstance(types, str) else types
    values = [schema.pop("const")] if "const" in schema else schema.get("enum")
    for name in types:
        fitting = (name, "integer") if name == "number" else (name,)
        if values is None:
            yield schema | {"type": name}
        elif own := [value for value in values if type_of(value) in fitting]:
            yield schema | {"type": name, "enum": own}


def _both(first: Schema, second: Schema | bool) -> dict[str, Any]:
    if isinstance(second, bool):
        return {**first} if second else {"type": []}
    both = {**first, **second}
    for key in first.keys() & second.keys():
        if key in ("required", "allOf"):
            both[key] = [*first[key], *second[key]]
        elif key == "properties":
            shared = first[key].keys() & second[key].keys()
            joined = {name: {"allOf": [first[key][name], second[key][name]]} for name in shared}
            both[key] = {**first[key], **second[key], **joined}
    return both


def _referred(reference: str, root: Schema) -> Any:
    if not isinstance(found := referred(reference, root), dict | bool):
        raise OptionError(f"tools has the $ref {reference!r}, which is not in its tool's schema.")
    return found
