"""The metadata and the tensors of a GGUF file, under the file's own names.

The `gguf` package's reader takes seconds on a large vocabulary, so the header is walked here.
"""

import mmap
import os
import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.files import is_there, read_bytes
from umbel.checkpoints.tensor_file import TensorFile
from umbel.checkpoints.weight_files import GGUF_MAGIC, GGUF_PART
from umbel.errors import CheckpointError
from umbel.model.quantised import BLOCKS, Quantised
from umbel.model.weights import HELD_AS, Tensor

# Of a metadata value, as `struct` and NumPy both name it.
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))
_STRING, _ARRAY = 8, 9
_TYPES = {
    **{0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"},
    **{2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0"},
    **{10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k"},
    **{16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s"},
    **{22: "iq2_s", 23: "iq4_xs", 29: "iq1_m", 34: "tq1_0", 35: "tq2_0"},
    **{4: "mxfp4", 39: "mxfp4", 40: "nvfp4"},
}
_OLLAMA_MXFP4 = 4  # which keeps the order that gpt-oss was published in
# Several times what any model has. They bound what a damaged count can cost.
_LONGEST_HEADER, _LONGEST_ARRAY, _MOST_ENTRIES, _MOST_AXES = 1 << 27, 1 << 22, 1 << 16, 4


class GgufFile(NamedTuple):
    path: Path  # of the first part
    metadata: dict[str, Any]  # an array is a list of strings, or a NumPy array of numbers
    tensors: dict[str, Tensor]  # with their axes in NumPy's order


class _Entry(NamedTuple):
    offset: int  # from the end of the header
    name: str
    shape: tuple[int, ...]
    kind: int


class _DamageError(Exception):
    pass


def read_gguf(path: Path) -> GgufFile:
    """`path` may be any part of a split file. The tensors' values are not read yet."""
    given = _read_part(path)
    count = given.metadata.get("split.count", 1)
    if not isinstance(count, int):
        raise CheckpointError(f"split.count in {path} is not a whole number. Get the file again.")
    named = GGUF_PART.search(path.name)
    if count <= 1:
        total = given.metadata.get("split.tensors.count")
        if named and isinstance(total, int) and total > len(given.tensors):
            raise CheckpointError(
                f"{path} has {len(given.tensors)} of {total} tensors, but its split.count does not "
                "say that it is a part. Get the file again."
            )
        return given
    if not named or int(named[1]) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts, which are found by their names. Give them back the "
            f"names that end as in -00001-of-{count:05}.gguf."
        )
    parts = list[GgufFile]()
    for number in range(1, count + 1):
        own = path.with_name(GGUF_PART.sub(f"-{number:05}-of-{count:05}", path.name))
        if not is_there(own):
            raise CheckpointError(f"{own} is missing. It is part {number} of {count}: download it.")
        parts.append(given if own == path else _read_part(own))
    return _joined(parts)


def _joined(parts: list[GgufFile]) -> GgufFile:
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    is_repeated = len(tensors) != sum(len(part.tensors) for part in parts)
    for index, part in enumerate(parts):
        said = [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        are_numbers = all(isinstance(each, int) for each in said)
        if is_repeated or not are_numbers or said != [index, len(parts), len(tensors)]:
            raise CheckpointError(
                f"{part.path} and the parts beside it were not split from one file. Get them again."
            )
    return parts[0]._replace(tensors=tensors)


def _read_part(path: Path) -> GgufFile:
    start, file = read_bytes(path, 32), TensorFile(path)
    if not start.startswith(GGUF_MAGIC):
        raise CheckpointError(f"{path} does not start as a GGUF file does. {file.remedy}")
    size = os.fstat(file.descriptor).st_size
    try:
        with mmap.mmap(file.descriptor, min(size, _LONGEST_HEADER), prot=mmap.PROT_READ) as data:
            header = _GgufHeader(data, path)
        return GgufFile(path, header.metadata, _tensors(file, header, size))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except _DamageError as error:
        raise CheckpointError(f"{path} is cut off or damaged: {error}. {file.remedy}") from None


class _GgufHeader:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self.end, self._subject = data, len(GGUF_MAGIC), "its header"
        _check_version(self._number("I"), path)
        tensors, keys = self._count("tensors", _MOST_ENTRIES), self._count("keys", _MOST_ENTRIES)
        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._name()) in self.metadata:
                raise _DamageError(f"it has {self._subject} twice")
            self.metadata[key] = self._value(self._number("I"))
        self.entries = [self._entry() for _ in range(tensors)]

    def _entry(self) -> _Entry:
        name, axes = self._name(), self._number("I")
        if axes > _MOST_AXES:
            raise _DamageError(f"{self._subject} has {axes} axes")
        *shape, kind, offset = self._numbers(f"{axes}QIQ")
        return _Entry(offset, name, tuple(shape[::-1]) or (1,), kind)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind, count = self._number("I"), self._count(f"items in {self._subject}", _LONGEST_ARRAY)
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _DamageError(f"{self._subject} has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _name(self) -> str:
        self._subject = "a name in its header"
        name = self._bytes(self._count("bytes in a name", _MOST_ENTRIES)).decode(errors="replace")
        self._subject = repr(name[:80])
        return name

    def _strings(self, count: int) -> list[str]:
        """Most of the header's time is spent here, so it makes no calls of its own."""
        data, at, strings = self._data, self.end, []
        length_at, size = struct.Struct("<Q").unpack_from, len(data)
        for _ in range(count):
            if (start := at + 8) > size or (at := start + length_at(data, at)[0]) > size:
                raise self._past_the_end()
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.end = at
        return strings

    def _count(self, what: str, most: int) -> int:
        if (count := int(self._number("Q"))) > most:
            raise _DamageError(f"it claims {count} {what}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code)[0]

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def _bytes(self, count: int) -> bytes:
        if self.end + count > len(self._data):
            raise self._past_the_end()
        self.end += count
        return self._data[self.end - count : self.end]

    def _past_the_end(self) -> _DamageError:
        return _DamageError(f"{self._subject} runs past byte {len(self._data)}")


def _check_version(version: int, path: Path) -> None:
    if version in (2 << 24, 3 << 24):
        raise CheckpointError(f"{path} is big-endian. Use the model's little-endian file.")
    if version not in (2, 3):
        raise CheckpointError(
            f"{path} has version {version} of GGUF. Use a file of version 2 or 3."
        )


def _tensors(file: TensorFile, header: _GgufHeader, size: int) -> dict[str, Tensor]:
    alignment = header.metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise _DamageError("general.alignment is not a power of two")
    tensors, start = {}, header.end + -header.end % alignment
    end, before = start, ""
    for offset, name, shape, kind in sorted(header.entries):
        if not (dtype := _TYPES.get(kind)):
            raise CheckpointError(
                f"{name[:80]!r} in {file.path} has the GGML type {kind}, which Umbel cannot read. "
                "Use another of the model's files, such as Q4_K_M or Q8_0."
            )
        (weights, items), held_as = BLOCKS.get(dtype, (1, 1)), HELD_AS.get(dtype, np.uint8)
        if 0 in shape or shape[-1] % weights:
            raise _DamageError(f"{name[:80]!r} cannot have the shape {shape} in {dtype}")
        if name in tensors:
            raise _DamageError(f"it has {name[:80]!r} twice")
        if start + offset < end or offset % alignment:
            problem = "is not aligned" if offset % alignment else f"overlaps {before[:80]!r}"
            raise _DamageError(f"{name[:80]!r} {problem}")
        stored = *shape[:-1], shape[-1] // weights * items
        end, before = start + offset + prod(stored) * np.dtype(held_as).itemsize, name
        if end > size:
            raise _DamageError(f"{name[:80]!r} ends at byte {end}, and the file at {size}")
        tensor = file.tensor(start + offset, stored, dtype, held_as)
        if kind == _OLLAMA_MXFP4:
            tensor = _in_ggml_order(tensor)
        tensors[name] = Quantised.of(tensor) if dtype in BLOCKS else tensor
    return tensors


def _in_ggml_order(blocks: Tensor) -> Tensor:
    """From neighbouring weights in each byte, to weights i and i + 16. A block's scale is first."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows = blocks.read(start, stop)
        codes = rows.reshape(-1, BLOCKS["mxfp4"].bytes)[:, 1:]
        low, high = codes[:, :8].copy(), codes[:, 8:].copy()
        codes[:, ::2], codes[:, 1::2] = low & 15 | high << 4, low >> 4 | high & 240
        return rows

    return Tensor(blocks.shape, blocks.dtype, read)
