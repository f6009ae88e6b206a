"""The arithmetic and the reading that a workload cannot do without, from the model's shape."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import install
from benchmarks.workloads import Workload

_Counts = Iterator[tuple[float, float, float]]  # multiplications, weights read, cache read


class Work(NamedTuple):
    operations: float  # a multiply-add is two
    bytes: float  # the weights and the cache once, and a shared prompt once for all


def least_work(workload: Workload, info: dict[str, Any]) -> list[Work]:
    """That of the prompts, and then of each step. `info` is Umbel's, of the loaded model."""
    config = json.loads((install.checkpoint(workload.model) / "config.json").read_bytes())
    count = _t5 if config["model_type"] == "t5" else _llama
    weight_bytes = info["weight_bytes"] / info["parameters"]
    cache_bytes = 4 if weight_bytes > 3 else 2
    return [
        Work(2 * multiplications, weights * weight_bytes + cache * cache_bytes)
        for multiplications, weights, cache in count(workload, config)
    ]


def least_seconds(work: list[Work], peak: float, bandwidth: float) -> float:
    """The prompts' arithmetic, and for each step the slower of its arithmetic and its reading."""
    prompts, *steps = work
    return prompts.operations / peak + sum(
        max(step.operations / peak, step.bytes / bandwidth) for step in steps
    )


def _llama(workload: Workload, config: dict[str, Any]) -> _Counts:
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


def _t5(workload: Workload, config: dict[str, Any]) -> _Counts:
    width, inner = config["d_model"], config["num_heads"] * config["d_kv"]
    encoders, decoders = config["num_layers"], config["num_decoder_layers"]
    feed_forward = 3 * config["d_ff"]  # gated
    # The keys and values of cross-attention are made once, so they count with the encoder.
    encoder = width * (encoders * (4 * inner + feed_forward) + decoders * 2 * inner)
    decoder = width * (decoders * (6 * inner + feed_forward) + config["vocab_size"])

    prompts, rows, shared = workload.prompt_lengths, workload.rows, sum(workload.prompt_lengths)
    yield encoder * shared + 2 * inner * encoders * sum(p**2 for p in prompts), encoder, 0
    for step in range(1, workload.new_tokens + 1):
        attention = 2 * inner * decoders * rows * (shared / len(prompts) + step)
        yield decoder * rows + attention, decoder, 2 * decoders * inner * (shared + rows * step)
