"""The standard workloads. Prompts are token ids cut from real English text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics


@dataclass(frozen=True)
class Workload:
    prompt_lengths: tuple[int, ...]
    new_tokens: int
    samples: int = 1  # greedy if 1
    width: int | None = None  # beam search if set

    @property
    def output_lengths(self) -> list[int]:
        return [self.new_tokens] * (self.samples * len(self.prompt_lengths))


SAMPLING = {"top_k": 40, "top_p": 0.9, "temperature": 0.9}

WORKLOADS = {
    "single": Workload((32,), 128),
    "prefill": Workload((1024,), 1),
    "branch": Workload((512,), 64, samples=16),
    "beam": Workload((128,), 64, width=16),
    "batch": Workload(tuple(16 + round(240 * i / 31) for i in range(32)), 64),
}


def english_text() -> str:
    """The Python language reference, which every Python ships."""
    return " ".join(" ".join(topics.values()).split())


def cut_prompts(workload: Workload, corpus: Sequence[int], rng: random.Random) -> list[list[int]]:
    """Fresh for every run, so that no prefix cache helps."""
    starts = rng.sample(range(len(corpus) - 1024), len(workload.prompt_lengths))
    return [list(corpus[s : s + n]) for s, n in zip(starts, workload.prompt_lengths, strict=True)]
