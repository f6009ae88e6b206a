"""Umbel, with speculation off: greedy text soon repeats itself, which would flatter it."""

import os
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import umbel
from benchmarks.engines import GGUF, GGUF_IN_FLOAT32, Contender, Run
from benchmarks.workloads import Prompts, Workload
from umbel.protocols import Steps, Tree


class Engine:
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        if contender.variant:
            os.environ["UMBEL_ISA"] = contender.variant
        dtype = {GGUF: "auto", GGUF_IN_FLOAT32: "float32"}.get(contender.dtype, contender.dtype)
        self.lm = umbel.load(source, dtype=dtype, threads=threads)

    def prepare(self, workload: Workload, **options: Any) -> Run:
        def run(prompts: Prompts) -> list[int]:
            generations = self.lm.generate(
                prompts,
                max_tokens=workload.new_tokens,
                n=workload.samples,
                width=workload.width if workload.width > 1 else None,
                ignore_eos=True,
                speculate=0,
                **workload.sampling,
                **options,
            )
            if sum(g.cached_tokens for g in generations) > 0.02 * sum(workload.prompt_lengths):
                raise RuntimeError("the prefix cache did part of the work")
            return [len(c.tokens) for generation in generations for c in generation.completions]

        return run

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        (future,) = self.lm._thread.submit([partial(_every_row, tokens)])
        return future.result()


def _every_row(tokens: list[int], tree: Tree) -> Steps[NDArray[np.float32]]:
    from umbel.protocols import LogitsRequest, SamplingParams  # the release has other names

    branch = tree.plant(tokens, use_cache=False)
    whole = SamplingParams(keep_row=True)
    branch.ask([LogitsRequest(position, whole) for position in range(len(tokens))])
    yield
    return np.stack([result.row for result in branch.results])
