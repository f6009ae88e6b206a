"""A byte-level BPE tokenizer from a vocabulary file and a merges file, however they are spelled."""

import ast
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from umbel.checkpoints.files import parse_json, read_text
from umbel.checkpoints.pickles import is_pickle, read_plain_pickle
from umbel.errors import CheckpointError, warn
from umbel.text.json_tokenizer import BYTE_OF, ByteLevelTokenizer

END_OF_TEXT = "<|endoftext|>"

_Spelling: TypeAlias = Callable[[Any], bytes]  # raises one of _MISSPELT
_Pair: TypeAlias = tuple[bytes, bytes]
_MISSPELT = (ValueError, KeyError, TypeError, AttributeError, SyntaxError)
_LONGEST_TOKEN = 1024
_LITERAL = r"""b'(?:[^'\\]|\\.)*'|b"(?:[^"\\]|\\.)*\""""
_TWO_LITERALS = re.compile(rf"\s*[(\[]?\s*({_LITERAL})[\s,]*({_LITERAL})\s*[)\]]?,?\s*")
_LOSSY = (
    "was saved as UTF-8 text, which is lossy: it has lost the tokens that are not whole "
    "characters. Save it again from the training code, as a pickle or as lists of integers."
)


def _raw(token: bytes | list[int]) -> bytes:
    if not isinstance(token, bytes | list | tuple):
        raise TypeError(token)
    return bytes(token)


def _literal(token: str) -> bytes:
    if not re.fullmatch(_LITERAL, token):
        raise ValueError(token)
    with warnings.catch_warnings(action="error"):  # an unknown escape becomes a SyntaxError
        return bytes(ast.literal_eval(token))


def _gpt2(token: str) -> bytes:
    return bytes(map(BYTE_OF.__getitem__, token))


def _latin1(token: str) -> bytes:
    return token.encode("latin-1")


def _escaped(token: str) -> bytes:
    return token.encode(errors="surrogateescape")


_SPELLINGS: tuple[_Spelling, ...] = (_raw, _literal, _gpt2, _latin1, _escaped)
_UNMERGED = re.compile(rb"<.*>|\[.*\]|madeupword\d{4}")  # marks, and fairseq's padding


def read_bpe(
    vocabulary_path: Path, merges_path: Path, special_tokens: Sequence[str] | None
) -> ByteLevelTokenizer:
    vocabulary = _read_vocabulary(vocabulary_path, special_tokens or ())
    known = set(vocabulary.values())
    if special_tokens is None:
        special_tokens = [END_OF_TEXT] if END_OF_TEXT.encode() in known else []
    specials = [token for token in special_tokens if token]
    try:
        made = {token.encode() for token in specials}
    except UnicodeEncodeError:
        raise CheckpointError(f"The special tokens {specials!a} are not valid Unicode.") from None
    merges = _read_merges(merges_path, known)
    made |= {left + right for left, right in merges}
    unmade = [t for t in known - made if len(t) > 1 and not _UNMERGED.fullmatch(t)]
    if unmade and not merges:
        raise CheckpointError(f"{merges_path} has no merges. Copy or save it again.")
    if unmade:
        warn(
            f"No merge in {merges_path} makes {len(unmade)} of the tokens in {vocabulary_path}, "
            f"such as {min(unmade)!r}. Is the file cut off?"
        )
    return ByteLevelTokenizer(vocabulary, merges, specials)


def _part(data: Any, key: str) -> Any:
    """Some scripts keep the vocabulary and the merges in one file."""
    inner = data.get(key) if isinstance(data, dict) else None
    return inner if isinstance(inner, dict | list) else data


def _read_vocabulary(path: Path, special_tokens: Collection[str]) -> dict[int, bytes]:
    data = read_plain_pickle(path) if is_pickle(path) else parse_json(read_text(path), path)
    tokens = _by_id(_part(data, "vocab"), path)

    def spell(token: Any, spelling: _Spelling) -> bytes:
        is_special = isinstance(token, str) and len(token) > 1 and token in special_tokens
        return token.encode() if is_special else spelling(token)

    for spelling in _SPELLINGS:
        with suppress(*_MISSPELT):
            vocabulary = {i: spell(token, spelling) for i, token in tokens.items()}
            # The right spelling gives every byte. Only GPT-2's is unmistakable without that.
            singles = {token for token in vocabulary.values() if len(token) == 1}
            if len(singles) == 256 or spelling is _raw or (spelling is _gpt2 and b" " in singles):
                return vocabulary
    if all(isinstance(token, str) for token in tokens.values()):
        raise CheckpointError(f"{path} {_LOSSY}")
    raise CheckpointError(f"{path} has tokens that are not bytes, text or lists of bytes.")


def _by_id(data: Any, path: Path) -> dict[int, Any]:
    items: list[Any] = list(enumerate(data)) if isinstance(data, list) else []
    if isinstance(data, dict):
        inverse = all(type(value) is int for value in data.values())
        items = [(v, k) if inverse else (k, v) for k, v in data.items()]
    if not items or not all(_is_id(i) for i, _ in items):
        raise CheckpointError(f"{path} is not a vocabulary: it should map token ids to tokens.")
    tokens = {int(i): token for i, token in items}
    if len(tokens) < len(items):
        raise CheckpointError(f"{path} gives one id to several tokens. Save it again.")
    return tokens


def _is_id(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch("[0-9]{1,7}", value))
    return type(value) is int and 0 <= value < 10**7


def _read_merges(path: Path, known: Collection[bytes]) -> list[_Pair]:
    entries = _merge_entries(path)
    furthest = 0
    for spelling in _SPELLINGS:
        merges = []
        for index, entry in enumerate(entries):
            if spelling in (_literal, _gpt2) and isinstance(entry, str) and not entry.strip(" \t"):
                continue  # in the other spellings, such a line merges white space
            if (pair := _pair(entry, spelling, known)) is None:
                furthest = max(furthest, index)
                break
            merges.append(pair)
        else:
            return merges
    if any(isinstance(entry, str) and "\ufffd" in entry for entry in entries):
        raise CheckpointError(f"{path} {_LOSSY}")
    raise CheckpointError(
        f"Merge {furthest + 1} of {path}, {reprlib.repr(entries[furthest])}, is not two tokens of "
        "the vocabulary that make a third. Use files that were saved together, and not as lossy "
        "UTF-8 text."
    )


def _merge_entries(path: Path) -> list[Any]:
    """Lines, or pairs."""
    if is_pickle(path):
        data = read_plain_pickle(path)
    else:
        text = read_text(path)
        if path.suffix != ".json" and not re.match(r'\s*\[\s*(\[\s*[\["]|"[^"]* |\]\s*$)', text):
            # Not splitlines, which also splits at characters that Latin-1 tokens have.
            return re.findall(r"[^\r\n]+", re.sub(r"^\s*#version[^\r\n]*", "", text))
        data = parse_json(text, path)
    data = _part(data, "merges")
    if not isinstance(data, list | tuple):
        raise CheckpointError(f"{path} is not a list of merges. Give the tokenizer's merges file.")
    return list(data)


def _pair(entry: Any, spelling: _Spelling, known: Collection[bytes]) -> _Pair | None:
    """None unless there is exactly one way to read it."""
    pairs = []
    for halves in _splits(entry, spelling) if isinstance(entry, str) else [entry]:
        with suppress(*_MISSPELT):
            left, right = map(spelling, halves)
            if left and right and left in known and right in known and left + right in known:
                pairs.append((left, right))
    return pairs[0] if len(pairs) == 1 else None


def _splits(line: str, spelling: _Spelling) -> Iterator[Sequence[str]]:
    if spelling is _gpt2:
        yield line.split()
    elif spelling is _literal:
        yield match.groups() if (match := _TWO_LITERALS.fullmatch(line)) else ()
    else:  # the separator can be part of a token too
        for gap in re.finditer("\t" if "\t" in line else " ", line[:_LONGEST_TOKEN]):
            yield line[: gap.start()], line[gap.end() :]
