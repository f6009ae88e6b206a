"""`transformers.generate` on PyTorch. A variant is a device, then "compiled" if it is."""

import torch
import transformers
from torch._dynamo.utils import counters

from benchmarks.engines import Contender, Run
from benchmarks.workloads import Prompts, Workload


class Engine:
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._has_encoder = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
        kind = "AutoModelForSeq2SeqLM" if self._has_encoder else "AutoModelForCausalLM"
        self._model = getattr(transformers, kind).from_pretrained(source, dtype=contender.dtype)
        device, _, self._compiled = contender.variant.partition(" ")
        self._model.to(device or "cpu")
        self._model.generation_config.eos_token_id = None
        self._options = {}
        if self._compiled:
            compiling = transformers.CompileConfig()
            compiling._compile_all_devices = True  # or a CPU would run eagerly
            self._options = {"cache_implementation": "static", "compile_config": compiling}

    def prepare(self, workload: Workload) -> Run:
        longest = max(workload.prompt_lengths)
        given = 1 if self._has_encoder else longest  # a decoder's start token, or the prompt

        def padded(rows: list[list[int]]) -> torch.Tensor:
            lists = [[0] * (longest - len(row)) + row for row in rows]
            return torch.tensor(lists, device=self._model.device)

        @torch.inference_mode()
        def run(prompts: Prompts) -> list[int]:
            output = self._model.generate(
                padded(prompts),
                attention_mask=padded([[1] * len(prompt) for prompt in prompts]),
                max_new_tokens=workload.new_tokens,
                num_return_sequences=workload.samples,
                num_beams=workload.width,
                do_sample=workload.samples > 1,
                pad_token_id=0,
                **workload.sampling,
                **self._options,
            )
            # Its beam search takes the static cache, but is never compiled.
            if self._compiled and workload.width == 1 and not counters["stats"]["unique_graphs"]:
                raise RuntimeError("transformers compiled nothing")
            return [len(row) - given for row in output.cpu()]

        return run
