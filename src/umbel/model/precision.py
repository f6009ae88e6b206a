"""What the native back end keeps each matrix in."""

from collections.abc import Mapping
from math import prod

from umbel.model.architecture import Architecture
from umbel.model.ops import ExpertsSpec, Parameter
from umbel.model.quantised import PACKED, QUANTISED, as_stored
from umbel.model.weights import Tensor, Weights

# Of a weight, with its share of the scales. The dtypes that a user may ask for are widest first.
DTYPE_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int4": 4.5}
_BITS = DTYPE_BITS | {name: 8 * size.bytes / size.weights for name, size in PACKED.items()}


def precisions(model: Architecture, weights: Weights, dtype: str) -> dict[Parameter, str]:
    """If `dtype` is one of the `QUANTISED`, each matrix stays as the file has it, if it can."""
    parameters = model.parameters.values()
    if dtype not in QUANTISED:
        return {each: each.precision_in(dtype) for each in parameters}
    chosen = {each: _own(each, weights[each.name]) for each in parameters}
    for spec in model.find(ExpertsSpec):  # an expert's gate and its other factor are one matrix
        if len({chosen[each] for each in spec.ups}) > 1:
            chosen |= dict.fromkeys(spec.ups, "bfloat16")
    return chosen


def bytes_in(chosen: Mapping[Parameter, str]) -> int:
    """Without the padding that a back end adds."""
    return int(sum(prod(each.shape) * _BITS[dtype] for each, dtype in chosen.items())) // 8


def _own(parameter: Parameter, tensor: Tensor) -> str:
    if tensor.dtype not in QUANTISED:
        return tensor.dtype if tensor.dtype in DTYPE_BITS else "float32"
    if len(parameter.shape) == 1 or parameter.least not in ("int4", "int8"):
        return "float32"  # they are small, and their inputs must not be rounded either
    blocks = as_stored(tensor)
    return blocks.dtype if blocks is not tensor and blocks.dtype in PACKED else "bfloat16"
