"""llama.cpp through its C interface, credited with forward passes only: it chooses no tokens.

Run as a program with a source, a target and a type such as Q4_0, this quantises a GGUF file.
"""

import logging
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import Contender, Run
from benchmarks.workloads import Prompts, Workload


class Token(NamedTuple):
    id: int
    position: int
    sequence: int
    wants_logits: bool


class Engine:
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        file = f"{source}/model.gguf".encode()
        self._model = llama.llama_model_load_from_file(file, llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {source}")
        self._threads = threads
        self._context = None

    def prepare(self, workload: Workload) -> Run:
        self._open_context(workload)
        memory = llama.llama_get_memory(self._context)

        def run(prompts: Prompts) -> list[int]:
            llama.llama_memory_clear(memory, False)
            for index, prompt in enumerate(prompts):
                first, last = index * workload.samples, len(prompt) - 1
                self._decode([Token(t, i, first, i == last) for i, t in enumerate(prompt)])
                for sample in range(first + 1, first + workload.samples):
                    llama.llama_memory_seq_cp(memory, first, sample, -1, -1)
            rows = list(enumerate(p for p in prompts for _ in range(workload.samples)))
            for step in range(workload.new_tokens - 1):
                self._decode([Token(p[step % len(p)], len(p) + step, i, True) for i, p in rows])
            # The last token of a completion is chosen but never read.
            return [llama.llama_memory_seq_pos_max(memory, i) + 2 - len(p) for i, p in rows]

        return run

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self._open_context(Workload((len(tokens),), 0))
        self._decode([Token(token, i, 0, True) for i, token in enumerate(tokens)])
        shape = len(tokens), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape).copy()

    def _open_context(self, workload: Workload) -> None:
        if self._context:
            llama.llama_free(self._context)
            llama.llama_batch_free(self._batch)
        longest = max(workload.prompt_lengths)
        options = llama.llama_context_default_params()
        # Samples share their prompt in one cache. Unrelated prompts are faster with one each.
        options.kv_unified = workload.samples > 1
        per_prompt = longest + workload.samples * workload.new_tokens
        options.n_ctx = len(workload.prompt_lengths) * math.ceil(per_prompt / 256) * 256  # its unit
        options.n_seq_max = workload.rows
        options.n_batch = max(longest, workload.rows)
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._context = llama.llama_init_from_model(self._model, options)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")

    def _decode(self, tokens: Sequence[Token]) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = token
            batch.n_seq_id[i] = 1
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama.llama_synchronize(self._context)


def quantise(source: str, target: str, dtype: str) -> int:
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{dtype}")
    return llama.llama_model_quantize(source.encode(), target.encode(), options)


if __name__ == "__main__":
    sys.exit(quantise(*sys.argv[1:]))
