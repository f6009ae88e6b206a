"""Marks give a chat its structure, and only the template may write one.

A mark is a special token, an added token that the template writes, or a tag of plain text such as
[INST]. While the template runs, each mark that a caller typed has a stand-in for its first
character. Afterwards, the marks that are still whole are the template's own.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer

_TAG = re.compile(r"<[/|\uff5c]?[^\W\d][\w|\uff5c▁:/-]*[>=]|\[/?[A-Z][A-Z_]{2,}\]")
_FIRST_WORD = re.compile(r"[\W\d_]{0,8}[^\W\d_]{1,16}")
_UNCLOSED = r"[<\[](?=[^\s<>\[\]]{0,64}\Z)"  # what follows it in the prompt might finish a mark
# Rare ideographs. They are printable and have no case, so a template's filters leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED = r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}"  # one of them, after tojson(ensure_ascii=true)


class Spelled(str):
    """Characters that get a token each, so that a typed mark has other tokens than a real one."""

    __slots__ = ()


def added_marks(tokenizer: Tokenizer, text: str) -> set[str]:
    """Those in a template's source or output that are added tokens, but not special ones."""
    added = {mark for mark in tokenizer.added_texts if mark in text}
    # Added tokens are also words and runs of white space, which are the same whoever writes them.
    return {mark for mark in added if re.match(r"[^\w\s▁]", mark) and re.search(r"[^\W\d_]", mark)}


def tags(tokenizer: Tokenizer, output: str) -> set[str]:
    """The marks in a template's output that are plain text."""
    plain = " ".join(part for part in tokenizer.split_special(output) if isinstance(part, str))
    return set(_TAG.findall(plain))


def mark_starts(tokenizer: Tokenizer, others: Collection[str]) -> re.Pattern[str]:
    """Finds the first character of each special token and other mark, even where they overlap."""
    special = _starts(tokenizer.special_tokens.values())
    return re.compile(f"(?P<other>{_starts(others)})|{special}|{_UNCLOSED}")


class Disguise:
    """For one run of a template. The same texts always get the same stand-ins."""

    def __init__(self, everything: object) -> None:
        """`everything` has all the texts that the template could write."""
        self._unused = _unused_stand_ins(everything)
        self._stand_ins: dict[tuple[str, bool], str] = {}  # by character, and whether to spell

    def new_stand_in(self) -> str:
        return next(self._unused)

    def hide(self, value: Any, starts: re.Pattern[str]) -> Any:
        """In every string of some nested data."""
        return _map_strings(value, lambda text: starts.sub(self._stand_in, text))

    def reveal(self, text: str) -> list[str]:
        if not self._stand_ins:
            return [text]
        meanings = {form: key for key, c in self._stand_ins.items() for form in (c, _escaped(c))}
        first, *rest = re.split(f"({'|'.join(map(re.escape, meanings))})", text)
        parts: list[str] = []
        run = [first]
        for stand_in, after in zip(rest[::2], rest[1::2], strict=True):
            character, spell = meanings[stand_in]
            run.append(character)
            if spell:
                head = match[0] if (match := _FIRST_WORD.match(after)) else after[:1]
                parts += ["".join(run), Spelled(head)]
                run = [after[len(head) :]]
            else:
                run.append(after)
        return [*parts, "".join(run)]

    def _stand_in(self, match: re.Match[str]) -> str:
        key = match[0], match["other"] is not None  # `encode_marked` sees to special tokens
        if key not in self._stand_ins:
            self._stand_ins[key] = self.new_stand_in()
        return self._stand_ins[key]


def encode_parts(tokenizer: Tokenizer, parts: Sequence[str | int]) -> list[int]:
    """As `encode_marked`, but no token reaches into a part that is `Spelled`."""
    ids: list[int] = []
    for number, (is_spelled, group) in enumerate(groupby(parts, lambda p: isinstance(p, Spelled))):
        first, *rest = group
        if is_spelled:
            ids += [token for c in str(first) for token in tokenizer.encode_fragment(c)]
        elif number == 0:
            ids += tokenizer.encode_marked([first, *rest])
        else:  # The text goes on, so it must not get the space that opens one.
            ids += tokenizer.encode_fragment(str(first))
            ids += tokenizer.encode_marked(["a", *rest])[len(tokenizer.encode_marked(["a"])) :]
    return ids


def _starts(marks: Collection[str]) -> str:
    rests = defaultdict[str, list[str]](list)
    for mark in sorted(filter(None, marks)):
        rests[re.escape(mark[0])].append(re.escape(mark[1:]))
    return "|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)"


def _unused_stand_ins(everything: object) -> Iterator[str]:
    texts: list[str] = []
    _map_strings(everything, texts.append)
    used = {*(text := "".join(texts)), *re.findall(_ESCAPED, text)}
    yield from (c for c in map(chr, _STAND_INS) if c not in used and _escaped(c) not in used)
    raise OptionError("The messages use every rare ideograph, and Umbel needs a few. Split them.")


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _map_strings(value: Any, change: Callable[[str], object]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
