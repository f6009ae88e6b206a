"""Logits in host memory, and the batched choice of tokens from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.backends.native import _kernels
from umbel.protocols import Query, Reading


class NativeLogits(NamedTuple):
    cpu: _kernels.Cpu
    rows: NDArray[np.float32]  # [rows, vocabulary and padding]
    vocab_size: int

    def read(self, queries: Sequence[tuple[int, Query]]) -> list[Reading]:
        fields = [(row, query.top, query.ranked, query.draw) for row, query in queries]
        choices = _kernels.choose(self.cpu, self.rows, self.vocab_size, fields)
        logit = self.rows.item
        readings = []
        for (row, query), (drawn, normaliser, top, ranked) in zip(queries, choices, strict=True):
            token = drawn if drawn >= 0 else query.target
            readings.append(
                Reading(
                    token,
                    math.nan if token is None else logit(row, token) - normaliser,
                    normaliser,
                    [(other, logit(row, other) - normaliser) for other in top],
                    self.rows[row, : self.vocab_size].copy() if query.keep_row else None,
                    ranked,
                )
            )
        return readings
