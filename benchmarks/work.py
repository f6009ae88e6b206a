"""The arithmetic and the reading that a workload cannot do without, from the model's shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.workloads import Workload

_Counts = Iterator[tuple[float, float, float]]  # multiplications, weights read, cache read


class Work(NamedTuple):
    operations: float  # a multiply-add is two
    bytes: float  # the weights and the cache once, and a shared prompt once for all


def least_work(workload: Workload, config: dict[str, Any], weight_bytes: float) -> list[Work]:
    """That of the prompts, and then of each step, for a model of Llama's shape."""
    cache_bytes = 4 if weight_bytes > 3 else 2
    return [
        Work(2 * multiplications, weights * weight_bytes + cache * cache_bytes)
        for multiplications, weights, cache in _counts(workload, config)
    ]


def least_seconds(work: list[Work], peak: float, bandwidth: float) -> float:
    """The prompts' arithmetic, and for each step the slower of its arithmetic and its reading."""
    prompts, *steps = work
    return prompts.operations / peak + sum(
        max(step.operations / peak, step.bytes / bandwidth) for step in steps
    )


def _counts(workload: Workload, config: dict[str, Any]) -> _Counts:
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    body = layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    head = width * config["vocab_size"]

    prompts, rows, shared = workload.prompt_lengths, workload.rows, sum(workload.prompt_lengths)
    attention = layers * width * sum(p**2 for p in prompts)
    yield body * shared + head * len(prompts) + attention, body + head, 0
    for step in range(1, workload.new_tokens):
        attention = 2 * layers * width * rows * (shared / len(prompts) + step)
        cache = 2 * layers * kv_width * (shared + rows * step)
        yield (body + head) * rows + attention, body + head, cache
