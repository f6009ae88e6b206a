"""What an adapter adds to the products of the rows that have it: x A' B'."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.model.ops import Parameter


class Factors(NamedTuple):
    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank], times the adapter's scale


# By the names of the matrices in `Architecture.parameters`.
Changes: TypeAlias = Mapping[str, Factors]


def fused(parts: Sequence[Parameter], changes: Changes) -> Factors | None:
    """For matrices that are stacked. Each has ranks of its own, unless it shares another's A."""
    starts = list(accumulate((part.shape[0] for part in parts), initial=0))
    own = [(at, changes[p.name]) for at, p in zip(starts, parts, strict=False) if p.name in changes]
    if not own:
        return None
    downs = {id(a): a for _, (a, _) in own}
    ranks = list(accumulate(map(len, downs.values()), initial=0))
    first_rank = dict(zip(downs, ranks, strict=False))
    up = np.zeros((starts[-1], ranks[-1]), np.float32)
    for row, (a, b) in own:
        up[row : row + len(b), first_rank[id(a)] : first_rank[id(a)] + len(a)] = b
    return Factors(np.concatenate(list(downs.values())), up)
