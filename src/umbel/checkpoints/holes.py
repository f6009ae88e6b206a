"""Zeros where weights should be. A download may fill a file with them first, and then stop.

Only a few rows of each matrix are read, unless they are zeros.
"""

from math import prod

import numpy as np

from umbel.checkpoints.files import some
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel
from umbel.errors import warn
from umbel.model.architecture import Architecture
from umbel.model.block import Sublayer
from umbel.model.ops import Norm
from umbel.model.quantised import as_stored
from umbel.model.weights import Tensor
from umbel.text.tokenizer import Tokenizer

# Fewer zero rows than one of so many parts may be padding, or tokens that were never trained.
_PARTS, _VOCABULARY_PARTS = 8, 128
_FEWEST_ROWS = 16
_STRIDE = 1 << 20  # the fewest elements from one place that is tried to the next


def warn_of_holes(saved: SavedModel, model: Architecture, tokenizer: Tokenizer) -> None:
    if holes := _in_model(saved, model, tokenizer):
        _warn(saved.origin, holes)
    for _, tensors in saved.stored[1:]:  # LoRA's other matrix starts as zeros
        firsts = {name: t for name, t in tensors.items() if "lora_a" in name.lower().split(".")}
        if holes := [f"all of {n}" for n, t in firsts.items() if _is_zero(t, 0, t.shape[0])]:
            _warn(saved.adapter, holes)


def _warn(origin: object, holes: list[str]) -> None:
    warn(
        f"{origin} has only zeros in {some(holes)}. Unless the model is untrained, a download or "
        "a copy stopped early: delete the weights, and get them again."
    )


def _in_model(saved: SavedModel, model: Architecture, tokenizer: Tokenizer) -> list[str]:
    """Whole tensors first."""
    place_of, specials = saved.config.place_of, tokenizer.special_tokens
    blocks = model.find(Sublayer)
    # Training may start these as zeros, so that a new layer changes nothing.
    outputs = {place_of(block.out.weights[0].name).name for block in blocks if block.out}
    places = (place_of(norm.gain.name) for norm in model.find(Norm) if norm.gain)
    gains = {place.name for place in places if not place.plus_one}
    vocabularies = {place_of(name).name for name in ("embedding", "head")}
    used = next((token + 1 for token in range(tokenizer.size)[::-1] if token not in specials), 1)
    unmerged = {bare_name(name, saved.config.prefix): t for name, t in saved.stored[0][1].items()}
    scales = {n: t for n, t in unmerged.items() if n.removesuffix("_scale") in saved.tensors}
    whole, partial = [], []
    for name, merged in (saved.tensors | scales).items():
        tensor = as_stored(unmerged.get(name, merged))
        if name not in gains and (len(tensor.shape) < 2 or name.endswith("bias")):
            continue
        rows = tensor.shape[0]
        tried = (min(used, rows), _VOCABULARY_PARTS) if name in vocabularies else (rows, _PARTS)
        if not (zeros := _zero_rows(tensor, *tried)):
            continue
        if not _is_zero(tensor, 0, rows):
            partial.append(f"rows {zeros.start} to {zeros.stop - 1} of {name}")
        elif name not in outputs:
            whole.append(f"all of {name}")
    return whole + partial


def _zero_rows(tensor: Tensor, rows: int, parts: int) -> range | None:
    """A run of them among the first `rows`. The last are tried first: most holes reach the end."""
    run = min(max(rows // parts, _FEWEST_ROWS), rows)
    for stop in range(rows, run - 1, -max(run, _STRIDE // prod(tensor.shape[1:]))):
        if _is_zero(tensor, stop - run, stop):
            return range(stop - run, stop)
    return None


def _is_zero(tensor: Tensor, start: int, stop: int) -> bool:
    """By its bits, since pruning with a mask leaves -0.0 too."""

    def has_bits(part: Tensor) -> bool:
        return any(np.ascontiguousarray(rows).view(np.uint8).any() for _, rows in part.slices())

    return not (has_bits(tensor.rows(start, 1)) or has_bits(tensor.rows(start, stop - start)))
