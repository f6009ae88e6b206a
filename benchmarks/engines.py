"""Each engine as a function from a workload's prompts to the lengths of what it generated."""

from collections.abc import Callable
from typing import TypeAlias

import umbel
from benchmarks.workloads import SAMPLING, Workload

Engine: TypeAlias = Callable[[Workload, list[list[int]]], list[int]]


def umbel_engine(model: umbel.LanguageModel) -> Engine:
    def run(workload: Workload, prompts: list[list[int]]) -> list[int]:
        generations = model.generate(
            prompts,
            max_tokens=workload.new_tokens,
            n=workload.samples,
            width=workload.width,
            ignore_eos=True,
            speculate=0,
            **(SAMPLING if workload.samples > 1 else {}),
        )
        if sum(g.cached_tokens for g in generations) > 0.02 * sum(workload.prompt_lengths):
            raise RuntimeError("the prefix cache did part of the work; try another --seed")
        return [len(c.tokens) for generation in generations for c in generation.completions]

    return run


def transformers_engine(name: str, dtype: str, threads: int) -> Engine:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def run(workload: Workload, prompts: list[list[int]]) -> list[int]:
        width = max(map(len, prompts))
        output = model.generate(
            torch.tensor([[0] * (width - len(p)) + p for p in prompts]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
            max_new_tokens=workload.new_tokens,
            num_return_sequences=workload.samples,
            num_beams=workload.width or 1,
            do_sample=workload.samples > 1,
            pad_token_id=0,
            **(SAMPLING if workload.samples > 1 else {}),
        )
        return [len(row) - width for row in output]

    return run
