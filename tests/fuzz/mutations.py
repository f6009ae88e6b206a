"""Random damage to a file's bytes, or to the values that it holds."""

import copy
import math

VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 255, 256, 4096, 2**24, 2**31, 2**63, 2**64, 10**400),
    *(0.5, -0.5, 1e-45, 1e-320, 1e39, 1e308, math.nan, math.inf, -math.inf),
    *("", " ", "a", "7", "٣", "a\nb", "\0", "a\0b", "\ud800", "\udcff", "猫", "Ġ", "x" * 5000),
    *("(", "(?i)a", "a{99999999999}", "(?P<a>b)", "..", "/", "<s>", "</s>", "b'\\x'", "{{", "{% x"),
    *([], [[]], [None], [1, 2], ["a", "b"], [-1], [{}], {}, {"a": None}, {"": {}}, {"1": 1}),
    "[" * 5000,
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"',;|:\\[]{}#-.0e\x1a\x80\x81\xc3\xff"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"\xed\xa0\x80", b"\\ud800", b"\\u0000", b'""'),
    *(b"NaN", b"1e999", b"null", b"b'", b"sep=", b"PAR1", b"9" * 5000, b"[" * 2000),
]


def damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 5])):
        start = draw.choice([0, len(data), *[draw.randint(0, len(data))] * 8])
        stop = start + draw.choice([0, 1, 1, 2, 9, 99, len(data)])
        elsewhere = draw.randint(0, len(data))
        copied = data[elsewhere : elsewhere + draw.randrange(60)]
        data[start:stop] = draw.choice([b"", draw.randbytes(1), copied, *draw.sample(PIECES, 3)])
    return bytes(data)


def damaged_value(draw, value, names=(), values=()):
    """`names` and `values` are more keys and values to try."""
    holder = [copy.deepcopy(value)]
    for _ in range(draw.choice([1, 1, 2, 3])):
        parent, key = holder, 0
        while isinstance(inner := parent[key], dict | list) and inner:
            if draw.random() < (0.03 if parent is holder else 0.25):
                break
            parent, key = inner, draw.choice(_keys(inner))
        siblings = [] if parent is holder else [parent[draw.choice(_keys(parent))]]
        new = copy.deepcopy(draw.choice(draw.choice([VALUES, VALUES, siblings, values]) or VALUES))
        action = 1 if parent is holder else draw.random()
        if action < 0.15:
            del parent[key]
        elif action < 0.45 and isinstance(parent, dict):
            name = draw.choice(draw.choice([names, names, ()]) or VALUES)
            if not isinstance(name, dict | list):
                parent[name] = parent.pop(key) if action < 0.22 else new
        else:
            parent[key] = new
    return holder[0]


def _keys(collection):
    return list(collection) if isinstance(collection, dict) else range(len(collection))
