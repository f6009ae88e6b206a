"""Which encoding a text file has. Where its bytes leave a doubt, the user has to say."""

import codecs
import io
import re
from typing import BinaryIO, TextIO

from umbel.errors import OptionError, warn

_SAMPLE = 1 << 16  # bytes
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or as plain text",
    **dict.fromkeys([b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"], "compressed. Unpack it"),
}
_WAY_OUT = "Save it as UTF-8, or give umbel batch its --encoding."
_GUESSES = {"cp1252": "Windows-1252", "utf_16_le": "UTF-16-LE", "utf_16_be": "UTF-16-BE"}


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
    """A marked file and UTF-8 need no guess. charset-normalizer would misread short ones, and
    give up on a whole file for one damaged row."""
    start = sample = file.read(_SAMPLE)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise OptionError(f"{name} is {what}.")
    if start.startswith((b"ustar\0", b"ustar  \0"), 257):
        raise OptionError(f"{name} is a tar archive. Unpack it.")
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8":
        if start.startswith("\ufeff".encode(encoding)):
            return encoding
    line, is_wide = 1, start.count(0) > len(start) // 200 + 1
    while sample.isascii() and not is_wide and (more := file.read(_SAMPLE)):
        line, sample = line + sample.count(b"\n"), more
    sample += b"" if is_wide else file.readline(_SAMPLE)  # so that no character is cut in two
    beyond_ascii = re.sub(r"[\0-\x7f]+", "", text := sample.decode(errors="replace"))
    if not is_wide and 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii):
        return "utf-8"
    from charset_normalizer import from_bytes  # slow to import

    candidates = ["utf_16_le", "utf_16_be"] if is_wide else ["cp1252"]
    best = from_bytes(sample, threshold=3 if is_wide else 0.85, cp_isolation=candidates).best()
    line += 0 if is_wide else text.count("\n", 0, text.index("\ufffd"))
    if not best or (not is_wide and beyond_ascii.strip("\ufffd")):  # then some of it is UTF-8
        cause = "holds NUL bytes" if is_wide else "has another encoding, or a mix"
        raise OptionError(f"Line {line} of {name} {cause}. {_WAY_OUT}")
    warn(f"Line {line} of {name} is not UTF-8, so the file is read as {_GUESSES[best.encoding]}.")
    return codecs.lookup(best.encoding).name


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Unlike surrogateescape, this also takes a broken unit of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("umbel-mark", _mark)
