"""Logits in host memory, and the batched choice of tokens from them."""

from dataclasses import fields
from weakref import WeakKeyDictionary

import numpy as np

from umbel.backends.native import _kernels
from umbel.protocols import SamplerOutput, SamplingBatch, SamplingParams


class NativeLogits:
    def __init__(self, cpu: _kernels.Cpu, vocab_size: int) -> None:
        self.rows = np.empty((0, _kernels.Program.stride_for(vocab_size)), np.float32)
        self._cpu, self._vocab_size = cpu, vocab_size
        self._registered = WeakKeyDictionary[SamplingParams, _kernels.NativeParams]()

    def make_room(self, rows: int) -> None:
        if rows > len(self.rows):
            self.rows = np.empty((rows, self.rows.shape[1]), np.float32)

    def sample(self, batch: SamplingBatch) -> SamplerOutput:
        rows, params = batch.rows, batch.params
        native = [self._registered.get(each) or self._register(each) for each in params]
        columns = _kernels.sample(
            self._cpu, self.rows, rows, native, batch.seeds, batch.steps, batch.targets, batch.edits
        )
        kept = [
            self.rows[row, : self._vocab_size].copy() if each.keep_row else None
            for row, each in zip(rows, params, strict=True)
        ]
        return SamplerOutput(*columns, kept)

    def _register(self, params: SamplingParams) -> _kernels.NativeParams:
        values = {field.name: getattr(params, field.name) for field in fields(params)}
        values["logit_bias"] = list(params.logit_bias.items())
        self._registered[params] = _kernels.NativeParams(self._vocab_size, **values)
        return self._registered[params]
