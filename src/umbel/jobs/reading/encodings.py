"""Which encoding a text file has. Where its bytes leave a doubt, the user has to say."""

import codecs
import io
import math
import re
from typing import BinaryIO, TextIO

from umbel.errors import OptionError, warn

_SAMPLE = 4096  # bytes
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or as plain text",
    **dict.fromkeys([b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"], "compressed. Unpack it"),
}
_WAY_OUT = "Save it as UTF-8, or give umbel batch its --encoding."
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]  # the last two need a byte-order mark
_MID_CHARACTER = re.compile(rb"([\x80-\xff]|[\xd8-\xdb].)\Z", re.DOTALL)  # in UTF-8 or UTF-16


def decoded(data: bytes, name: str) -> str:
    """A whole file's text, with \\n for every kind of line break."""
    encoding = detect(io.BytesIO(data), name)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise OptionError(
            f"{name} is not valid {encoding.upper()} at byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise OptionError(f"{name} holds NUL bytes, so is not text. Save it as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def as_text(file: BinaryIO, encoding: str) -> TextIO:
    """Bytes that the encoding lacks become lone surrogates, which spoil only their own row."""
    return io.TextIOWrapper(file, encoding, errors="umbel-mark")


def checked_encoding(name: str) -> str:
    try:
        b"text".decode(name, errors="umbel-mark")
    except (LookupError, ValueError):
        raise OptionError(
            f"encoding={name!r} is not an encoding, such as utf-8, cp1251 or shift_jis."
        ) from None
    return name


def detect(file: BinaryIO, name: str) -> str:
    from charset_normalizer import from_bytes  # slow to import, and few commands read a file

    start = file.read(8)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise OptionError(f"{name} is {what}.")
    line, sample = _sample(file)
    unmarked = ["utf_16_le", "utf_16_be"] * (b"\0" in sample)
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=_ENCODINGS + unmarked)
    # It ranks by how much a text looks like prose, but bytes are never valid UTF-8 by chance.
    best = min(matches, key=lambda m: bool(unmarked) or m.encoding != "utf_8", default=None)
    if best and "\0\0" in str(best):
        raise OptionError(f"{name} holds NUL bytes, so is not text. {_WAY_OUT}")
    if not best or (best.encoding == "cp1252" and best.chaos >= 1):
        raise OptionError(f"Line {line} of {name} is neither UTF-8 nor Windows-1252. {_WAY_OUT}")
    encoding = codecs.lookup(best.encoding).name
    if encoding != "utf-8" and not best.bom:
        guess = encoding.upper().replace("CP", "Windows-")
        warn(f"Line {line} of {name} is not UTF-8, so the file is read as {guess}.")
    return encoding


def _sample(file: BinaryIO) -> tuple[int, bytearray]:
    """Whole characters from the first line that is not ASCII, or from a start that has NULs."""
    file.seek(0)
    line, sample = 1, file.read(_SAMPLE)
    if b"\0" not in sample:
        file.seek(0)
        while (sample := file.readline(_SAMPLE)) and sample.isascii():
            line += sample.endswith(b"\n")
    whole = bytearray(sample)
    while _MID_CHARACTER.search(whole[-2:]) and (more := file.read(4)):
        whole += more
    return line, whole


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Unlike surrogateescape, this also takes a broken unit of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("umbel-mark", _mark)
