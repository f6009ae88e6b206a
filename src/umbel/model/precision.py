"""Conversions between the precisions of weights.

NumPy has no bfloat16, so those are held as their bits, in uint16. The ml_dtypes package would add
the type, but importing it takes longer than loading a small model.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

HELD_AS: dict[str, type[np.generic]] = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
}


def convert(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """`values` in another precision, rounded to nearest with ties to even."""
    if values.dtype == HELD_AS[dtype]:
        return values
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):  # an infinite weight is reported when the model runs
            return values.astype(dtype, copy=False)
    bits = convert(values, "float32").view(np.uint32)
    rounded = bits >> 16 & 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    rounded[np.isnan(values)] = 0x7FC0
    return rounded.astype(np.uint16)
