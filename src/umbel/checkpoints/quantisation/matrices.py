"""Puts each quantised matrix of a checkpoint together, under the name of its unquantised self."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.families import CONFIG
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.files import is_there, read_json
from umbel.checkpoints.naming import bare_name, mismatch
from umbel.checkpoints.quantisation.config import formats_of
from umbel.checkpoints.quantisation.mxfp4 import Mxfp4
from umbel.checkpoints.quantisation.parts import Format, MatrixParts, StoredMatrix
from umbel.errors import CheckpointError
from umbel.model.weights import HELD_AS, Tensor, convert

# Where the settings were kept before config.json had them.
_OLD_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Umbel does not quantise activations, keys or values with these.
_OTHER_SCALES = re.compile(
    r"\.(input|output|[qkv]|kv|prob)_(scale|scale_ub|zero_point)$|[._]activation_scale$"
)


class Assembled(NamedTuple):
    tensors: dict[str, Tensor]
    stored: dict[str, Tensor]  # with each matrix's parts in place of it


def assembled(config: Family, tensors: dict[str, Tensor], folder: Path, origin: Path) -> Assembled:
    if isinstance(config, FallbackConfig):  # transformers reports the tensors that it cannot place
        return Assembled(tensors, tensors)
    formats = _formats(config, tensors, folder)
    own = {n: t for n, t in tensors.items() if not config.ignores(bare_name(n, config.prefix))}
    places = [config.place_of(name) for name in config.architecture().parameters]
    transposed = {place.name: place.transposed for place in places}
    found, stored = {}, dict[str, Tensor]()
    used = set(filter(_OTHER_SCALES.search, own))
    for name, tensor in own.items():
        stems = {each: stem for each in formats if (stem := each.stem_of(name, tensor))}
        if not stems:
            continue
        (weights, pieces), parts = _first_that_fits(stems, own, origin)
        used |= parts.taken
        target = parts.stem
        if target.endswith("."):  # GPTQ and AWQ replace a module, even GPT-2's transposed kind
            target, bias = f"{parts.stem}weight", f"{parts.stem}bias"
            if transposed.get(bare_name(target, config.prefix)):
                weights = weights.transposed()
            if bare_name(bias, config.prefix) not in transposed and _is_zeros(own.get(bias)):
                used.add(bias)  # AutoGPTQ gave every matrix one
        if target in own and target not in parts.taken:
            raise mismatch(origin, f"they have {target} both as it is and quantised")
        found[target] = weights
        stored |= {target + end: replace(t, dtype=weights.dtype) for end, t in pieces.items()}
    if formats and formats != [Mxfp4()]:
        lack = f"no matrix in {formats[0].dtype}"
        if not found:
            raise mismatch(origin, f"they have {lack}, unlike what quantization_config says")
        for name, tensor in own.items():
            if tensor.dtype not in HELD_AS and name not in used:
                raise mismatch(origin, f"{name} has the type {tensor.dtype}, and is part of {lack}")
    rest = {name: tensor for name, tensor in tensors.items() if name not in used}
    return Assembled(rest | found, rest | stored)


def _formats(config: Family, tensors: dict[str, Tensor], folder: Path) -> list[Format]:
    if config.quantization_config:
        return formats_of(config.quantization_config, folder / CONFIG)
    if not any(name.endswith(".qweight") for name in tensors):
        return [Mxfp4()]  # which needs no settings
    for name, method in _OLD_FILES.items():
        if is_there(path := folder / name):
            return formats_of({"quant_method": method} | read_json(path), path)
    raise CheckpointError(
        f"{folder} has quantised weights, but no quantization_config in {CONFIG}, and no "
        f"{' or '.join(_OLD_FILES)}. Download all of the model's files, and give their folder."
    )


def _first_that_fits(
    stems: dict[Format, str], tensors: dict[str, Tensor], origin: Path
) -> tuple[StoredMatrix, MatrixParts]:
    problems = []
    for each, stem in stems.items():
        try:
            return each.matrix(parts := MatrixParts(tensors, stem)), parts
        except ValueError as error:
            problems.append(str(error))
    raise mismatch(origin, problems[0])


def _is_zeros(bias: Tensor | None) -> bool:
    if not bias or len(bias.shape) != 1 or bias.dtype not in HELD_AS:
        return False
    return not convert(bias.whole(), "float32").any()
