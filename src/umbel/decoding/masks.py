"""Sets of tokens as runners take them: token i is bit i % 8 of byte i // 8."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Flags: TypeAlias = NDArray[np.bool_]  # [vocabulary]


def packed(flags: Flags) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes()


def unpacked(mask: bytes | None, size: int) -> Flags:
    """None is every token."""
    if mask is None:
        return np.ones(size, bool)
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=size, bitorder="little").view(bool)


def in_both(first: bytes | None, second: bytes) -> bytes:
    if first is None:
        return second
    size = min(len(first), len(second))  # either may be padded
    return (np.frombuffer(first, np.uint8, size) & np.frombuffer(second, np.uint8, size)).tobytes()
