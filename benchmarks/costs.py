"""What a wide beam costs in memory, and a schema in time. Prints Markdown tables."""

import multiprocessing
import resource
import statistics
import sys
import time
from typing import Any

import umbel
from benchmarks.workloads import english_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 96

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # too long to end in time


def beam_memory(prompt_length: int, width: int) -> tuple[float, float]:
    """Peak megabytes above the loaded model's, and what a copy of the cache for each beam takes."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    lm = umbel.load(MODEL)
    prompt = lm.encode(english_text()[:20000])[:prompt_length]
    before = peak()
    lm.beam_search(prompt, width=width, max_tokens=16, ignore_eos=True)
    token_bytes = lm.info.cache_bytes / lm.info.cache_tokens
    return (peak() - before) / 1e6, width * (prompt_length + 16) * token_bytes / 1e6


def schema_cost(lm: umbel.LanguageModel, n: int) -> tuple[float, float]:
    """Median milliseconds a step, without and with the schema, its compilation included."""

    def step_time(**options: Any) -> float:
        start = time.perf_counter()
        result = lm.generate("People, as JSON:", n=n, max_tokens=TOKENS, top_k=40, **options)
        if any(len(completion.tokens) != TOKENS for completion in result.completions):
            raise RuntimeError("a completion ended early, so the work differs")
        return (time.perf_counter() - start) / TOKENS * 1e3

    step_time(json_schema=SCHEMA)  # the vocabulary's tables are built once for a model
    pairs = [
        (step_time(ignore_eos=True, seed=seed), step_time(json_schema=SCHEMA, seed=seed))
        for seed in range(5)
    ]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def main() -> None:
    print("\n| Prompt | Width | Peak above the model | A cache for each beam would be |")
    print("|---" * 4 + "|")
    for length, width in (128, 16), (128, 256), (2048, 256):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:  # a peak never comes down
            used, unshared = fresh.apply(beam_memory, (length, width))
        print(f"| {length} | {width} | {used:.0f} MB | {unshared:.0f} MB |", flush=True)

    print("\n| Samples | A step | With a schema | Added |")
    print("|---" * 4 + "|")
    with umbel.load(MODEL) as lm:
        for n in 1, 16:
            free, bound = schema_cost(lm, n)
            print(f"| {n} | {free:.1f} ms | {bound:.1f} ms | {bound / free - 1:.0%} |", flush=True)


if __name__ == "__main__":
    main()
