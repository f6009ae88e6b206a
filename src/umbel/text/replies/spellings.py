"""From a pattern that finds a mark to the ways in which a model may write it.

A pattern is lax: it may skip anything, look ahead or repeat for ever. A grammar needs each token
and each name set apart, and an end to every repetition.
"""

import re
from itertools import product
from typing import NamedTuple

from umbel.text.replies.mark_tokens import STAND_IN

NAME, KEY, VALUE, SPACE = "\udc00\udc01\udc02\udc03"  # like the marks' stand-ins, never in a text
_SLOTS = {"(?P<name>": NAME, "(?P<key>": KEY, "(?P<value>": VALUE}
_APART = re.compile(f"[\ud800-{VALUE}]")
MOST_REPEATS = 20
_MOST_SPELLINGS = 64
_ATOM = re.compile(
    r"(\((?:\?(?:P<\w+>|<?[=!]|[a-z]*:))?|\[\^?(?:\\.|[^\]\\])+\]|\\x\w\w|\\u\w{4}|\\.|.)"
    r"(?:([?*+]|\{\d*,?\d*\})[?+]?)?",
    re.DOTALL,
)
_COUNTS = {"": "1", "?": "0,1", "*": ",", "+": "1,"}
_PRINTABLE = [*map(chr, range(32, 127)), "\n", "\t", "\r"]


class MarkSpelling(NamedTuple):
    regex: str  # in llguidance's syntax, with stand-ins and the four characters above
    example: str  # a short text that it matches


_NOTHING = MarkSpelling("", "")


def spellings(pattern: str) -> list[MarkSpelling]:
    """Raises a ValueError for a pattern that is beyond it."""
    atoms = _ATOM.findall(pattern)[::-1]
    found = _alternatives(atoms)
    if atoms:
        raise ValueError(f"{pattern!r} has a stray bracket")
    return found


def escaped(text: str) -> str:
    return "".join(c if c.isalnum() or STAND_IN.match(c) else f"\\x{{{ord(c):x}}}" for c in text)


def _alternatives(atoms: list[tuple[str, str]]) -> list[MarkSpelling]:
    """Takes atoms off the end of the list, up to the bracket that closes this group."""
    done, branch = list[MarkSpelling](), [_NOTHING]
    while atoms and atoms[-1][0] != ")":
        atom, count = atoms.pop()
        if atom == "|":
            done, branch = [*done, *branch], [_NOTHING]
            continue
        ways = _group(atom, atoms) if atom[0] == "(" else _repeated(atom, count)
        # Alternatives of mere text share a regex, unless they are what a mark starts with.
        if branch != [_NOTHING] and len(ways) > 1 and not any(_APART.search(w.regex) for w in ways):
            ways = [MarkSpelling(f"(?:{'|'.join(way.regex for way in ways)})", ways[0].example)]
        branch = [MarkSpelling(a + c, b + d) for (a, b), (c, d) in product(branch, ways)]
        if len(done) + len(branch) > _MOST_SPELLINGS:
            raise ValueError(f"a mark has over {_MOST_SPELLINGS} spellings")
    return list(dict.fromkeys([*done, *branch]))


def _group(opening: str, atoms: list[tuple[str, str]]) -> list[MarkSpelling]:
    ways = _alternatives(atoms)
    if not atoms:
        raise ValueError("a pattern has a bracket that is never closed")
    if (count := atoms.pop()[1]).startswith("{"):
        raise ValueError("a pattern repeats a group a number of times")
    if opening[-1] in "=!":
        return [_NOTHING]
    if opening in _SLOTS:
        return [MarkSpelling(_SLOTS[opening], _SLOTS[opening])]
    return [*ways, _NOTHING] if count in ("?", "*") else ways


def _repeated(atom: str, count: str) -> list[MarkSpelling]:
    if atom in ("^", "$", r"\A", r"\Z", r"\b"):
        return [_NOTHING]
    if STAND_IN.match(atom):
        return [MarkSpelling(atom, atom), *[_NOTHING] * (count in ("?", "*"))]
    matches = re.compile(atom, re.DOTALL).fullmatch
    letters = [c for c in dict.fromkeys([*_PRINTABLE, atom[-1]]) if matches(c)]
    low, comma, high = _COUNTS.get(count, count[1:-1]).partition(",")
    least = int(low or 0)
    most = int(high or least + MOST_REPEATS) if comma else least
    if not letters or most > 5 * MOST_REPEATS:
        raise ValueError(f"a pattern has {atom + count!r}, which Umbel cannot write")
    if count in ("*", "+") and {" ", "\n"} <= set(letters):  # what may be anything is white space
        return [MarkSpelling(escaped(" " * least) + SPACE, " " * least)]
    regex = escaped(letters[0]) if len(letters) == 1 else f"[{escaped(''.join(letters))}]"
    return [MarkSpelling(regex + f"{{{least},{most}}}" * bool(count), letters[0] * least)]
