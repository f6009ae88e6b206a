"""Facts about a loaded model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelInfo:
    source: str
    folder: str
    family: str
    parameters: int
    dtype: str  # of the weights as loaded
    checkpoint_dtype: str
    weight_bytes: int
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    vocab_size: int
    tokenizer: str
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    backend: str
    instruction_set: str  # of the CPU code that the back end chose
    threads: int
    cache_bytes: int  # the limit for keys and values; on a CPU, memory is taken as it is used
    cache_tokens: int
    encoder_layers: int = 0
    adapter: str | None = None
    device: str = "cpu"
    tensor_parallel: int = 1  # the sizes in bytes are then rank 0's
    compiled: bool = False
