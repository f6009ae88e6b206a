"""A JSON schema as llguidance can hold it, and the keywords that had to be left out.

A rewrite may narrow a schema. Only what is left out lets through a text that it would not accept.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from umbel.errors import OptionError, warn

Schema: TypeAlias = dict[str, Any]

# What llguidance must be told beside a `maskable` schema.
GUIDANCE = {"coerce_one_of": True, "json_allow_general_unicode_escapes": True}

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}

_NO_MASK = (
    *("not", "if", "then", "else", "dependentRequired", "dependentSchemas", "dependencies"),
    *("contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
_HELD_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"}
_HELD_FORMATS |= {"uuid", "uri"}
_ANY_TEXT_FORMATS = {"path", "file-path", "directory-path", "binary", "password"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LOOKS_AROUND = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9])")  # or refers back
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a float, and then as an int64
_OF_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_CHILDREN |= {"anyOf", "allOf", "oneOf"}


class Maskable(NamedTuple):
    schema: Schema
    left_out: list[str]


def maskable(schema: Schema) -> Maskable:
    root, left_out = deepcopy(schema), list[str]()
    nodes = list(_nodes(root))
    for node in nodes:
        _list_property_names(node, root)
        left_out += _settle_format(node)
        left_out += _drop_what_no_mask_holds(node)
        if isinstance(node.get("oneOf"), list) and not _keep_apart(node["oneOf"], root):
            left_out.append("oneOf (read as anyOf)")
    is_pointed_into = any("/oneOf/" in str(node.get("$ref")) for node in nodes)
    for node in nodes:
        # llguidance lets a branch contain itself only in an anyOf that has nothing beside it.
        node.pop("discriminator", None)
        if "oneOf" in node and "anyOf" not in node and not is_pointed_into:
            node["anyOf"] = node.pop("oneOf")
        _repair_bounds(node)
    return Maskable(root, list(dict.fromkeys(left_out)))


def arguments_schema(parameters: Schema) -> Schema:
    """A tool's, made maskable. An object gets only the keys that it lists, unless it asks for more:
    a function would fail on another, and a small model can invent them until the length limit."""
    root = maskable(parameters).schema
    nodes = list(_nodes(root))
    if any(map(_is_joined, nodes)):
        return root
    for node in nodes:
        keys = _properties(node)
        lists_keys = keys or (node is root and "properties" in node)
        needs_more = any(not isinstance(k, str) or k not in keys for k in _list(node, "required"))
        if lists_keys and not needs_more and not node.keys() & _OF_MORE_KEYS:
            node["additionalProperties"] = False
    return root


def check_keywords(name: str, schema: Schema, *, strict: bool = False) -> None:
    """Warn of the keywords that are left out, or under `strict` refuse them."""
    try:
        listed = ", ".join(maskable(schema).left_out[:8])
    except RecursionError:
        raise OptionError(f"{name} is nested too deep.") from None
    if listed and strict:
        raise OptionError(
            f"{name} is strict, but no mask can hold its {listed}. Leave that out, or turn strict "
            "off."
        )
    if listed:
        warn(f"No mask can hold {listed} in {name}, so the text may break that. Check it after.")


def referred(reference: str, root: Schema) -> Any:
    """What a `$ref` points to. None if that is not in this schema."""
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, ValueError, TypeError):
        return None
    return found


def _nodes(node: object) -> Iterator[Schema]:
    if isinstance(node, list):
        for item in node:
            yield from _nodes(item)
    elif isinstance(node, dict):
        yield node
        for name, child in node.items():
            if name in _CHILDREN:
                yield from _nodes(child)
            elif name in _NAMED_CHILDREN and isinstance(child, dict):
                yield from _nodes(list(child.values()))


def _resolved(node: Any, root: Schema) -> Schema:
    """The node, or what it refers to. Empty if that is not known."""
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        node = referred(reference, root)
    return node if isinstance(node, dict) else {}


def _is_joined(node: Schema) -> bool:
    """Whether it makes one object of several schemas, so that each may list only some keys."""
    own = bool(node.keys() & {"properties", "required", *_OF_MORE_KEYS})
    return own + len(_list(node, "allOf")) + len(node.keys() & {"$ref", "anyOf", "oneOf"}) > 1


def _list_property_names(node: Schema, root: Schema) -> None:
    """pydantic's dict[Enum, int], or a dict whose keys have a pattern."""
    if "propertyNames" not in node or node.keys() & {"properties", "patternProperties"}:
        return
    names, values = _resolved(node["propertyNames"], root), node.get("additionalProperties", True)
    rules = names.keys() - {"type", "title", "description"}
    if listed := _values(names):
        node["properties"] = {key if isinstance(key, str) else str(key): values for key in listed}
    elif rules == {"pattern"} and not _LOOKS_AROUND.search(str(names["pattern"])):
        node["patternProperties"] = {str(names["pattern"]): values}
    else:
        if names and not rules:  # any string
            del node["propertyNames"]
        return
    del node["propertyNames"]
    node["additionalProperties"] = False


def _settle_format(node: Schema) -> Iterator[str]:
    name = node.get("format")
    if not isinstance(name, str) or name in _HELD_FORMATS:
        return
    del node["format"]
    if re.fullmatch("uuid[1-8]", name) and "pattern" not in node:
        node["pattern"] = _UUID % name[-1]
    elif name not in _ANY_TEXT_FORMATS and "string" in _types(node):
        yield f"format {name[:40]!r}"


def _drop_what_no_mask_holds(node: Schema) -> Iterator[str]:
    names = list(_NO_MASK)
    if _LOOKS_AROUND.search(str(node.get("pattern"))):
        names.append("pattern")
    required = _list(node, "required")
    if any(name not in required for name in _properties(node)):
        names += ["minProperties", "maxProperties"]
    for name in names:
        if name in node and (name, node.pop(name)) not in (
            ("uniqueItems", False),
            ("minProperties", 0),
        ):
            yield name


def _keep_apart(listed: list[Any], root: Schema) -> bool:
    """Whether no value fits two branches. A tag that tells objects apart becomes required."""
    branches = [_resolved(branch, root) for branch in listed]
    objects = [branch for branch in branches if _types(branch) == {"object"}]
    others = [branch for branch in branches if _types(branch) != {"object"}]
    if len(objects) > 1:
        for tag in _properties(objects[0]):
            if _differ([_resolved(_properties(each).get(tag), root) for each in objects]):
                break
        else:
            return False
        for each in objects:
            if tag not in (required := _list(each, "required")):
                each["required"] = [*required, tag]
    return _differ(others + objects[:1])


def _differ(branches: list[Schema]) -> bool:
    """Each has its own constants, or else its own types."""
    constants = [repr(value) for branch in branches for value in _values(branch)]
    kinds = [_types(branch) for branch in branches if not _values(branch)]
    kinds.append({kind for branch in branches if _values(branch) for kind in _types(branch)})
    if len(set(constants)) < len(constants) or len(kinds) > 7:  # JSON has six types
        return False
    return not any(one & other for one, other in combinations(kinds, 2))


def _repair_bounds(node: Schema) -> None:
    bounds = {name: node[name] for name in _LOWER + _UPPER if type(node.get(name)) in (int, float)}
    for name, bound in bounds.items():
        node[name] = max(bound, -_LARGEST) if name in _LOWER else min(bound, _LARGEST)
    # llguidance bars a number whose digits begin a bound's, such as 0.9 under a maximum of 0.99.
    if node.get("type") != "number" or node.keys() & {"multipleOf", "enum", "const", "anyOf"}:
        return
    texts = [format(Decimal(repr(b)), "f") for b in bounds.values() if 1e-4 < abs(b) < 1e15]
    starts = {float(t[:end]) for t in texts if "." in t for end in range(t.index(".") + 2, len(t))}
    if inside := sorted(x for x in starts if all(_holds(*each, x) for each in bounds.items())):
        node["anyOf"] = [{name: node.pop(name) for name in bounds}, {"enum": inside}]


def _holds(name: str, bound: float, value: float) -> bool:
    if value == bound:
        return not name.startswith("exclusive")
    return (value > bound) == (name in _LOWER)


def _types(node: Schema) -> set[str]:
    """An integer counts as a number."""
    given = [node["type"]] if isinstance(node.get("type"), str) else _list(node, "type")
    given = given or [JSON_TYPES.get(type(value), "number") for value in _values(node)]
    return {str(name).replace("integer", "number") for name in given or JSON_TYPES.values()}


def _values(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else _list(node, "enum")


def _list(node: Schema, name: str) -> list[Any]:
    """A schema that is malformed passes through, for llguidance to refuse."""
    return value if isinstance(value := node.get(name), list) else []


def _properties(node: Schema) -> Schema:
    return value if isinstance(value := node.get("properties"), dict) else {}
