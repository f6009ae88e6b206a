"""Sorts out the shapes that a prompt or a batch of prompts can take."""

import reprlib
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.api.branch import Branch
from umbel.errors import OptionError
from umbel.text.messages import Message

OnePrompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Branch
Prompts: TypeAlias = Sequence[OnePrompt | NDArray[np.integer[Any]]]
AnyPrompts: TypeAlias = OnePrompt | Prompts | NDArray[np.integer[Any]]


def split_batch(
    prompts: object, attention_mask: object = None, pad_id: object = None
) -> tuple[list[Any], bool]:
    """The prompts, without their padding, and whether they came as a batch."""
    items = listed(prompts)
    if not isinstance(items, list):
        is_batch = False
    elif items:
        is_batch = isinstance(listed(items[0]), str | list | Branch)
    else:
        is_batch = getattr(prompts, "ndim", 2) > 1  # [] is an empty batch; an empty vector is not
    rows = [listed(row) for row in items] if is_batch else [items]
    if attention_mask is None and pad_id is None:
        return rows, is_batch
    if attention_mask is not None and pad_id is not None:
        raise OptionError("attention_mask and pad_id both say where the padding is. Give one.")
    if not all(isinstance(row, list) and not is_conversation(row) for row in rows):
        raise OptionError("attention_mask and pad_id are for token ids. Text needs no padding.")
    if pad_id is not None:
        if not _is_integer(pad_id):
            raise OptionError(f"pad_id={pad_id!r}: should be an integer.")
        return [row[_inside([token != pad_id for token in row])] for row in rows], is_batch
    masks = listed(attention_mask) if is_batch else [attention_mask]
    if not isinstance(masks, list) or len(masks) != len(rows):
        raise OptionError(f"attention_mask should have {len(rows)} rows, as the prompts do.")
    return [_unmasked(row, listed(masks[i]), i) for i, row in enumerate(rows)], is_batch


def own_options(per_prompt: object, prompts: int, *, is_batch: bool) -> list[dict[str, Any]]:
    """What each prompt sets for itself. None sets nothing, except for max_tokens."""
    if per_prompt is None:
        return []
    if not is_batch:
        raise OptionError("per_prompt is for a batch. Give one prompt's options as keywords.")
    rows = listed(per_prompt)
    if not isinstance(rows, list) or not all(map(_are_options, rows)):
        raise OptionError(
            f'per_prompt should be a list of dicts such as [{{"n": 2}}, {{}}], not '
            f"{reprlib.repr(per_prompt)}."
        )
    if len(rows) != prompts:
        raise OptionError(
            f"per_prompt has {len(rows)} entries for {prompts} prompts. Give one for each, with "
            "{} for a prompt that has no options of its own."
        )
    return [
        {k: v for k, v in (row or {}).items() if v is not None or k == "max_tokens"} for row in rows
    ]


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(m, Mapping) for m in prompt)


def token_ids(ids: object, vocab_size: int) -> list[int]:
    tokens = listed(ids)
    if not isinstance(tokens, list):
        raise OptionError(f"Expected a list of token ids, not {reprlib.repr(ids)}.")
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocab_size:
        return tokens  # the usual case, with no Python step for each token
    for token in tokens:
        if not _is_integer(token) or not 0 <= token < vocab_size:
            raise OptionError(
                f"{reprlib.repr(token)} is not a token id: ids are integers from 0 to "
                f"{vocab_size - 1}."
            )
    return list(map(index, tokens))


def token_id_lists(lists: object, count: int, vocab_size: int) -> list[list[int]]:
    rows = listed(lists)
    if not isinstance(rows, list) or len(rows) != count:
        raise OptionError(f"Expected {count} lists of token ids: one for each branch.")
    return [token_ids(row, vocab_size) for row in rows]


def listed(value: Any) -> Any:
    """Arrays, tensors and other sequences as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    is_text = isinstance(value, str | bytes | bytearray)
    return list(value) if isinstance(value, Sequence) and not is_text else value


def _are_options(row: object) -> bool:
    return row is None or (isinstance(row, Mapping) and all(isinstance(name, str) for name in row))


def _is_integer(value: object) -> bool:
    return type(value := listed(value)) is not bool and isinstance(value, int)


def _inside(real: list[bool]) -> slice:
    """From the first real token to the last."""
    if True not in real:
        return slice(0, 0)
    return slice(real.index(True), len(real) - real[::-1].index(True))


def _unmasked(row: list[Any], mask: object, number: int) -> list[Any]:
    if not isinstance(mask, list) or len(mask) != len(row) or any(m not in (0, 1) for m in mask):
        raise OptionError(f"Row {number} of attention_mask should be {len(row)} zeros and ones.")
    inside = _inside([bool(flag) for flag in mask])
    if not all(mask[inside]):
        raise OptionError(
            f"Row {number} of attention_mask has a 0 between 1s. Only the edges can be padding."
        )
    return row[inside]
