"""The arithmetic and the reading that a workload cannot do without, from the model's shape."""

from typing import Any, NamedTuple

from benchmarks.workloads import Workload


class Work(NamedTuple):
    operations: float  # a multiply-add is two
    bytes: float  # the weights and the cache once a step, and a shared prompt once for all


def least_work(workload: Workload, config: dict[str, Any], bytes_per_weight: float) -> Work:
    count = _t5 if config["model_type"] == "t5" else _llama
    multiplications, weights_read, cache_read = count(workload, config)
    cache_bytes = 4 if bytes_per_weight > 3 else 2
    return Work(2 * multiplications, weights_read * bytes_per_weight + cache_read * cache_bytes)


def _llama(workload: Workload, config: dict[str, Any]) -> tuple[float, float, float]:
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    body = layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    head = width * config["vocab_size"]

    prompts, rows, steps = workload.prompt_lengths, workload.rows, workload.new_tokens - 1
    shared, own = steps * sum(prompts), rows * steps**2 / 2  # cached positions over all steps
    pairs = sum(p**2 / 2 for p in prompts) + shared * rows / len(prompts) + own
    linear = body * sum(prompts) + head * len(prompts) + (body + head) * rows * steps
    return (
        linear + 2 * layers * width * pairs,
        (body + head) * (steps + 1),
        2 * layers * kv_width * (shared + own),
    )


def _t5(workload: Workload, config: dict[str, Any]) -> tuple[float, float, float]:
    width, inner = config["d_model"], config["num_heads"] * config["d_kv"]
    encoders, decoders = config["num_layers"], config["num_decoder_layers"]
    feed_forward = 3 * config["d_ff"]  # gated
    # The keys and values of cross-attention are made once, so they count with the encoder.
    encoder = width * (encoders * (4 * inner + feed_forward) + decoders * 2 * inner)
    decoder = width * (decoders * (6 * inner + feed_forward) + config["vocab_size"])

    prompts, rows, steps = workload.prompt_lengths, workload.rows, workload.new_tokens
    shared, own = steps * sum(prompts), rows * steps**2 / 2
    pairs = encoders * sum(p**2 for p in prompts) + decoders * (shared * rows / len(prompts) + own)
    return (
        encoder * sum(prompts) + decoder * rows * steps + 2 * inner * pairs,
        encoder + decoder * steps,
        2 * decoders * inner * (shared + own),
    )
