"""The models, and the work that is asked of them."""

from typing import NamedTuple, TypeAlias

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
USEFUL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
T5 = "google/flan-t5-small"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BART = "facebook/bart-large-cnn"
RANDOM_QWEN = "random/Qwen3.5-0.8B-random"  # see random_qwen.py
TINY = "tiny"  # see tiny.py

TOP_K, TOP_P, TEMPERATURE = 40, 0.9, 0.9

Prompts: TypeAlias = list[list[int]]


class Workload(NamedTuple):
    prompt_lengths: tuple[int, ...]
    new_tokens: int
    samples: int = 1  # greedy if 1
    width: int = 1  # beam search if more
    model: str = SMALL

    @property
    def rows(self) -> int:
        """The sequences that grow side by side."""
        return len(self.prompt_lengths) * self.samples * self.width

    @property
    def output_lengths(self) -> list[int]:
        return [self.new_tokens] * (self.samples * len(self.prompt_lengths))

    @property
    def sampling(self) -> dict[str, float]:
        """Under the names that most engines use."""
        options = {"top_k": TOP_K, "top_p": TOP_P, "temperature": TEMPERATURE}
        return options if self.samples > 1 else {}

    def shortened(self) -> "Workload":
        """The same code paths in a moment, to warm an engine up."""
        length = min(max(64 // self.rows, 2), *self.prompt_lengths)
        lengths = (length,) * len(self.prompt_lengths)
        return self._replace(prompt_lengths=lengths, new_tokens=min(self.new_tokens, 3))

    @property
    def model_name(self) -> str:
        return self.model.partition("/")[2].removesuffix("-Instruct").removesuffix("-instruct")

    @property
    def title(self) -> str:
        """For a reader who has not met the workload's name."""
        count, longest = len(self.prompt_lengths), max(self.prompt_lengths)
        if self.model == T5:
            return f"Encoder-decoder, {count} inputs"
        if self.width > 1:
            return f"Beam search, width {self.width}"
        if self.samples > 1:
            return f"{self.samples} samples of a prompt"
        if count > 1:
            return f"A batch of {count} prompts"
        return "One stream" if self.new_tokens > 1 else f"A {longest:,}-token prompt"

    def describe(self) -> str:
        count, least, most = (of(self.prompt_lengths) for of in (len, min, max))
        span = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        prompts = f"{count} prompts of {span} tokens" if count > 1 else f"a {span}-token prompt"
        method = "greedy"
        if self.samples > 1:
            filters = f"top-k {TOP_K}, top-p {TOP_P}, temperature {TEMPERATURE}"
            method = f"{self.samples} samples ({filters})"
        elif self.width > 1:
            method = f"beam search of width {self.width}"
        made = f"{self.new_tokens} new token{'s' * (self.new_tokens > 1)}"
        return f"{self.model_name}, {prompts}, {method}, {made}"


WORKLOADS = {
    "single": Workload((32,), 128),
    "prefill": Workload((1024,), 1),
    "branch": Workload((512,), 64, samples=16),
    "beam": Workload((128,), 64, width=16),
    "batch": Workload(tuple(16 + round(240 * i / 31) for i in range(32)), 64),
    "seq2seq": Workload((128,) * 8, 32, width=4, model=T5),
}
for _name, _model in ("1.7b", USEFUL), ("granite", GRANITE):
    WORKLOADS |= {
        f"single-{_name}": Workload((32,), 64, model=_model),
        f"prefill-{_name}": Workload((1024,), 1, model=_model),
        f"branch-{_name}": Workload((512,), 32, samples=16, model=_model),
    }
