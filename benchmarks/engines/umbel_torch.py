"""Umbel's PyTorch back end. A contender's variant is its device."""

import umbel
from benchmarks.engines import Contender
from benchmarks.engines.umbel import Engine as Native


class Engine(Native):
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        options = {"device": contender.variant, "threads": threads}
        if contender.variant == "cuda":  # by default it would leave the other engines no memory
            options["cache_memory"] = "2GB"
        self.lm = umbel.load(source, backend="torch", dtype=contender.dtype, **options)
