"""GPT-2's spelling of bytes: printable Latin-1 as itself, the others from U+0100 on."""

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)
_CHARACTER_OF = {byte: chr(256 + index) for index, byte in enumerate(_OTHERS)}

BYTE_OF = {_CHARACTER_OF.get(byte, chr(byte)): byte for byte in range(256)}


def spelled(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)
