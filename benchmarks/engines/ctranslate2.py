"""CTranslate2, which takes the tokens' strings in place of their ids."""

import json
from pathlib import Path

import ctranslate2

from benchmarks.engines import Contender, Run
from benchmarks.workloads import TEMPERATURE, TOP_K, TOP_P, Prompts, Workload


class Engine:
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        (vocabulary,) = Path(source).glob("*vocabulary.json")
        self._strings = json.loads(vocabulary.read_bytes())
        self._has_encoder = vocabulary.name.startswith("shared")
        kind = ctranslate2.Translator if self._has_encoder else ctranslate2.Generator
        self._model = kind(source, compute_type=contender.dtype, intra_threads=threads)

    def prepare(self, workload: Workload) -> Run:
        count = workload.new_tokens
        options: dict[str, float] = {
            "beam_size": workload.width,
            "num_hypotheses": workload.samples,
        }
        if workload.samples > 1:
            options |= {
                "sampling_topk": TOP_K,
                "sampling_topp": TOP_P,
                "sampling_temperature": TEMPERATURE,
            }

        def run(prompts: Prompts) -> list[int]:
            batch = [[self._strings[token] for token in prompt] for prompt in prompts]
            if self._has_encoder:
                results = self._model.translate_batch(
                    batch, min_decoding_length=count, max_decoding_length=count, **options
                )
                return [len(tokens) for result in results for tokens in result.hypotheses]
            # Leaving the prompt out of the result lets it be read in one pass.
            results = self._model.generate_batch(
                batch, min_length=count, max_length=count, include_prompt_in_result=False, **options
            )
            return [len(tokens) for result in results for tokens in result.sequences_ids]

        return run
