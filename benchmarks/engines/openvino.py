"""OpenVINO GenAI, through its continuous-batching pipeline or its stateful ("sdpa") one."""

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.engines import Contender, Run
from benchmarks.workloads import Prompts, Workload


class Engine:
    def __init__(self, source: str, contender: Contender, threads: int) -> None:
        properties = {"INFERENCE_NUM_THREADS": threads}
        self._stateful = contender.variant == "sdpa"
        if self._stateful:
            self._pipeline = genai.LLMPipeline(
                source, "CPU", ATTENTION_BACKEND="SDPA", **properties
            )
        else:
            scheduler = genai.SchedulerConfig()
            scheduler.cache_size = 1  # GB: ample, so that no run waits for the cache to grow
            scheduler.max_num_batched_tokens = 1024  # the default of 256 is slower on a batch
            self._pipeline = genai.ContinuousBatchingPipeline(source, scheduler, "CPU", properties)

    def prepare(self, workload: Workload) -> Run:
        config = genai.GenerationConfig(
            max_new_tokens=workload.new_tokens,
            ignore_eos=True,
            num_beams=workload.width,
            num_return_sequences=workload.samples,
            do_sample=workload.samples > 1,
            **workload.sampling,
        )

        def run(prompts: Prompts) -> list[int]:
            tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
            if self._stateful:
                (tensor,) = tensors
                return [len(tokens) for tokens in self._pipeline.generate(tensor, config).tokens]
            results = self._pipeline.generate(tensors, [config] * len(tensors))
            return [len(tokens) for result in results for tokens in result.m_generation_ids]

        return run
