"""The calls that transformers is timed on, after `umbel.patch`."""

import warnings
from functools import partial

import umbel
from benchmarks.engines import Contender
from benchmarks.engines.transformers import Engine as Unpatched


class Engine(Unpatched):
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        super().__init__(source, contender, threads)
        warnings.simplefilter("error", umbel.UmbelWarning)  # no call may fall back
        lm = umbel.patch(self._model, threads=threads).generate.language_model()
        # Greedy text soon repeats itself, which would flatter speculation.
        lm.stream = partial(lm.stream, speculate=0)
