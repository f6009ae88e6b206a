"""Fresh prompts of real English."""

import itertools
import random
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks import install
from benchmarks.workloads import Prompts, Workload

_LONGEST_PROMPT = 4096


class Corpus:
    """Prompts cut from the Python language reference, which every Python ships."""

    def __init__(self, model: str) -> None:
        self.tokenizer = Tokenizer.from_file(str(install.checkpoint(model) / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self._tokens = self.encode(" ".join(" ".join(topics.values()).split()))
        # No two prompts start with the same token, so no prefix cache can help.
        starts = list({t: i for i, t in enumerate(self._tokens[:-_LONGEST_PROMPT])}.values())
        random.Random(0).shuffle(starts)
        self._starts = itertools.cycle(starts)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def cut(self, workload: Workload) -> Prompts:
        cuts = zip(workload.prompt_lengths, self._starts, strict=False)
        return [self._tokens[start : start + length] for length, start in cuts]
