"""Several tensors as one, still read only when a back end asks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.model.weights import Tensor, convert


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along their rows, in float32: some of them may have been edited."""

    def read(start: int, stop: int) -> NDArray[Any]:
        pieces = []
        for tensor in tensors:
            if (first := max(start, 0)) < (last := min(stop, tensor.shape[0])):
                pieces.append(convert(tensor.read(first, last), "float32"))
            start, stop = start - tensor.shape[0], stop - tensor.shape[0]
        return np.concatenate(pieces) if pieces else np.empty((0, *shape[1:]), np.float32)

    shape = sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]
    return Tensor(shape, tensors[0].dtype, read, all(tensor.sliceable for tensor in tensors))
