"""How much a pickle would become, told from its instructions before any of them runs.

A value counts again wherever it is used, so the limit also bounds walking or printing the result.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LIMIT = 512 << 20  # bytes, as estimated here
_STEP, _OBJECT, _CHARACTER = 64, 256, 4  # for an instruction; a container or a call; a letter
LONGEST_PICKLE = _LIMIT // _CHARACTER
_DEEPEST = 100  # hashing a deep tuple overflows the C stack
_CALLS = {"REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST", "PERSID", "BINPERSID"}
_CHANGES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class TooLargeError(Exception):
    """Its message follows the file's name."""

    def __init__(self, why: str = f"would unpickle to more than {_LIMIT >> 20} MiB") -> None:
        super().__init__(why)


@dataclass(slots=True)
class Outline:
    """In place of a value. Numbers, text and bytes stand for themselves."""

    maker: str  # the instruction
    parts: list[Any]  # what that took, and what was appended since
    size: int
    depth: int = 0
    is_used: bool = False  # then a change would go uncounted in whatever holds it


def check_size(file: Any, check: Callable[[str, list[Any]], None] = lambda *_: None) -> None:
    """Reads one pickle. `check` sees each instruction that takes values, and those values.

    `file` must read no more than it has, whatever length it is asked for.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    total = 0
    for steps, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        name, takes = opcode.name, opcode.stack_before
        total += _STEP
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            index = len(memo) if argument is None else argument
            if index > steps:  # the unpickler would make room for so many values
                raise ValueError(name)
            memo[index] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
            total += _size(stack[-1])
        elif takes:
            marked = pickletools.markobject in takes
            first = marks.pop() - (name in _CHANGES) if marked else len(stack) - len(takes)
            if first < (marks[-1] if marks else 0):
                raise ValueError(name)
            parts = stack[first:]
            del stack[first:]
            check(name, parts)
            made = _made(name, parts)
            stack += [made] * len(opcode.stack_after)
            if name in _CALLS or name == "BUILD":  # it may copy what it is given
                total += max(made.size, _OBJECT)
            elif name not in _CHANGES:
                total += _OBJECT
        elif name.startswith("EMPTY"):
            stack.append(Outline(name, [], _STEP))
            total += _OBJECT
        elif opcode.stack_after:
            stack.append(Outline(name, [argument], _STEP) if name == "GLOBAL" else argument)
            total += _size(argument) - _STEP
        if total > _LIMIT:
            raise TooLargeError


def _size(value: object) -> int:
    if isinstance(value, Outline):
        return value.size
    if isinstance(value, str | bytes | bytearray):
        return _STEP + _CHARACTER * len(value)
    return _STEP + (value.bit_length() // 2 if isinstance(value, int) else 0)


def _made(instruction: str, parts: list[Any]) -> Outline:
    made = parts.pop(0) if instruction in _CHANGES else Outline(instruction, [], _STEP)
    for part in parts:
        made.size += _size(part)
        if isinstance(part, Outline):
            made.depth, part.is_used = max(made.depth, part.depth + 1), True
    if made.is_used:
        raise TooLargeError("holds a value that holds itself")
    if made.depth > _DEEPEST:
        raise TooLargeError(f"holds values nested more than {_DEEPEST} deep")
    if instruction != "BUILD":
        made.parts += parts
    return made
