"""Which encoding a text file has. Where its bytes leave a doubt, the user has to say."""

import codecs
import io
import re
from functools import partial
from typing import BinaryIO, TextIO

from umbel.errors import OptionError, warn

_CHUNK = 1 << 20
_MARKS = {  # UTF-32's first, since one of them starts as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or as plain text",
    **dict.fromkeys([b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"], "compressed. Unpack it"),
}
_WAY_OUT = "Save it as UTF-8, or give umbel batch its --encoding."
_UNDECODED = re.compile(r"[\udc80-\udcff]")  # as surrogateescape spells a byte
# Western text has an accent here and there. Other scripts have whole words of such bytes.
_FOREIGN_WORD = re.compile(r"[\udc80-\udcff]{3,}|[\udc81\udc8d\udc8f\udc90\udc9d]")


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
    start = file.read(4096)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise OptionError(f"{name} is {what}.")
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 8 * min(even, odd)):  # the high bytes of Latin text
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(start) // 200 + 1:
        raise OptionError(f"{name} holds NUL bytes, so is not text. {_WAY_OUT}")
    file.seek(0)
    return _utf8_or_windows(file, name)


def _utf8_or_windows(file: BinaryIO, name: str) -> str:
    """Reads it all: a file's only accent may be on its last line."""
    valid = invalid = foreign = 0  # characters beyond ASCII
    line = 1  # of the first invalid one
    chunks = iter(partial(file.read, _CHUNK), b"")
    for text in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
        first = None if text.isascii() else _UNDECODED.search(text)
        if not invalid:
            line += text.count("\n", 0, first.start() if first else None)
        undecoded = len(_UNDECODED.findall(text)) if first else 0
        invalid += undecoded
        valid += len(text) - len(text.encode("ascii", "ignore")) - undecoded
        foreign += sum(map(len, _FOREIGN_WORD.findall(text))) if first else 0
    if valid >= invalid:
        return "utf-8"
    if valid or 2 * foreign > invalid:
        raise OptionError(
            f"Line {line} of {name} is not UTF-8, and the file does not look like Windows-1252 "
            f"either: it has another encoding, or a mix. {_WAY_OUT}"
        )
    warn(f"Line {line} of {name} is not UTF-8, so the file is read as Windows-1252.")
    return "cp1252"


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Unlike surrogateescape, this also takes a broken unit of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("umbel-mark", _mark)
