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
# Windows-1252 can decode other scripts too, but Western words have no such run of bytes.
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{5}")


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
    start = file.read(_SAMPLE)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise OptionError(f"{name} is {what}.")
    # A job records the byte order of a marked file, which charset-normalizer does not report.
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8":
        if start.startswith("\ufeff".encode(encoding)):
            return encoding
    # In short texts, charset-normalizer mistakes UTF-16's byte order, and UTF-8 for UTF-16.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 8 * min(even, odd)):  # the high bytes of Latin text
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(start) // 200 + 1:
        raise OptionError(f"{name} holds NUL bytes, so is not text. {_WAY_OUT}")
    line, sample = _beyond_ascii(file)
    if not sample:
        return "utf-8"
    from charset_normalizer import from_bytes  # slow to import, and most prompts are ASCII

    # Its threshold would reject a short line with a symbol, and it may rank valid UTF-8 second.
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=["utf_8", "cp1252"])
    if any(match.encoding == "utf_8" for match in matches):
        return "utf-8"
    if not matches or _OTHER_SCRIPT.search(sample):
        raise OptionError(f"Line {line} of {name} is neither UTF-8 nor Windows-1252. {_WAY_OUT}")
    warn(f"Line {line} of {name} is not UTF-8, so the file is read as Windows-1252.")
    return "cp1252"


def _beyond_ascii(file: BinaryIO) -> tuple[int, bytes]:
    """The number of the first line that is not ASCII, and a piece of it with whole characters."""
    file.seek(0)
    line = 1
    while (piece := file.readline(_SAMPLE)) and piece.isascii():
        line += piece.endswith(b"\n")
    more = b"" if piece.endswith(b"\n") else file.read(3)
    return line, piece + re.split(rb"[^\x80-\xbf]", more)[0]


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Unlike surrogateescape, this also takes a broken unit of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("umbel-mark", _mark)
