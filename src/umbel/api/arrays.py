"""Generations as the padded arrays that a training step takes."""

import reprlib
from collections.abc import Iterable
from operator import index
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from umbel.errors import OptionError
from umbel.results import Generation


class TokenArrays(dict[str, NDArray[Any]]):
    """A dict of arrays of one shape, [completions, tokens]. Each is also an attribute."""

    input_ids: NDArray[np.int64]  # the prompt, the completion, any end token, and padding
    attention_mask: NDArray[np.int64]  # 0 for padding
    completion_mask: NDArray[np.int64]  # 1 for what was generated
    logprobs: NDArray[np.float32]  # of the token in the same place; 0 where it was not generated

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name not in self:
            raise AttributeError(f"{name} is not one of the arrays: {', '.join(self)}")
        return self[name]


def to_arrays(
    generations: Generation | Iterable[Generation],
    pad_id: int = 0,
    *,
    padding_side: Literal["right", "left"] = "right",
) -> TokenArrays:
    """A row for each completion, in order, with its prompt before it and its end token after."""
    if isinstance(pad_id, bool) or not hasattr(pad_id, "__index__") or abs(index(pad_id)) >= 2**63:
        raise OptionError(f"pad_id={pad_id!r}: should be an integer.")
    if padding_side not in ("right", "left"):
        raise OptionError(f'padding_side={padding_side!r}: should be "right" or "left".')
    rows = []
    for generation in generations if isinstance(generations, Iterable) else [generations]:
        if not isinstance(generation, Generation):
            raise OptionError(
                f"to_arrays takes what generate or score returns, not {reprlib.repr(generation)}."
            )
        for each in generation.completions:
            tokens, logprobs = each.tokens, each.logprobs
            if each.end_token is not None:
                tokens, logprobs = [*tokens, each.end_token], [*logprobs, each.end_logprob or 0.0]
            rows.append((generation.prompt_tokens, tokens, logprobs))

    shape = len(rows), max((len(prompt) + len(made) for prompt, made, _ in rows), default=0)
    arrays = TokenArrays(
        input_ids=np.full(shape, index(pad_id), np.int64),
        attention_mask=np.zeros(shape, np.int64),
        completion_mask=np.zeros(shape, np.int64),
        logprobs=np.zeros(shape, np.float32),
    )
    for row, (prompt, tokens, logprobs) in enumerate(rows):
        stop = len(prompt) + len(tokens) if padding_side == "right" else shape[1]
        first = stop - len(tokens)
        arrays.input_ids[row, first - len(prompt) : stop] = [*prompt, *tokens]
        arrays.attention_mask[row, first - len(prompt) : stop] = 1
        arrays.completion_mask[row, first:stop] = 1
        arrays.logprobs[row, first:stop] = logprobs
    return arrays
