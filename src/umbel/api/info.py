"""Facts about a loaded model, and a look at its running engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.checkpoints.checkpoint import Checkpoint
from umbel.engine.thread import EngineThread
from umbel.errors import UmbelError
from umbel.model.attention import Attention
from umbel.model.experts import Experts
from umbel.options import LoadOptions
from umbel.protocols import Runner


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
    compiled: bool = False  # steps replay as CUDA graphs
    experts: int = 0  # in a layer
    experts_per_token: int = 0
    recurrent_layers: int = 0
    cache_states: int = 0  # of those layers; they are a part of `cache_bytes`
    kernels: str | None = None  # "native", "triton" or "portable"; None on another's forward pass
    bit_identical: bool = False  # a seed's results, whatever the batch and the cache
    model_defaults: dict[str, float] = field(default_factory=dict, hash=False)  # as options
    draft: str | None = None


class LoadedRunner(NamedTuple):
    """A runner, and what `ModelInfo` says of it."""

    runner: Runner
    backend: str
    dtype: str
    device: str
    instruction_set: str
    threads: int
    weight_bytes: int
    cache_bytes: int
    kernels: str | None = None
    bit_identical: bool = False
    compiled: bool = False


def describe(
    source: str, checkpoint: Checkpoint, settings: LoadOptions, loaded: LoadedRunner
) -> ModelInfo:
    model, limits = checkpoint.architecture, loaded.runner.limits
    layers = model.decoder.layers  # none are known of a module that runs its own forward pass
    attention = next(iter(model.decoder.find(Attention)), None)
    experts = next(iter(model.find(Experts)), None)
    return ModelInfo(
        source=source,
        folder=str(checkpoint.saved.folder),
        family=model.family,
        parameters=checkpoint.parameters,
        dtype=loaded.dtype,
        checkpoint_dtype=checkpoint.dtype,
        weight_bytes=loaded.weight_bytes,
        layers=len(layers),
        width=model.decoder.hidden_size,
        feed_forward_width=layers[0].mlp.intermediate_size if layers else 0,
        heads=attention.heads if attention else 0,
        kv_heads=attention.kv_heads if attention else 0,
        head_size=attention.head_size if attention else 0,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        tokenizer=checkpoint.tokenizer.description,
        bos_token_id=checkpoint.bos_token_id,
        eos_token_ids=checkpoint.eos_token_ids,
        has_chat_template=checkpoint.chat_template is not None,
        backend=loaded.backend,
        instruction_set=loaded.instruction_set,
        threads=loaded.threads,
        cache_bytes=loaded.cache_bytes,
        cache_tokens=limits.page_count * limits.page_size if loaded.cache_bytes else 0,
        encoder_layers=max(len(model.encoder.layers), 1) if model.encoder else 0,
        adapter=str(checkpoint.saved.adapter) if checkpoint.saved.adapter else None,
        device=loaded.device,
        tensor_parallel=settings.tensor_parallel,
        compiled=loaded.compiled,
        experts=experts.count if experts else 0,
        experts_per_token=experts.top_k if experts else 0,
        recurrent_layers=sum(not isinstance(layer.mixer, Attention) for layer in layers),
        cache_states=limits.state_count,
        kernels=loaded.kernels,
        bit_identical=loaded.bit_identical,
        model_defaults=dict(checkpoint.saved.sampling_defaults),
        draft=settings.draft,
    )


@dataclass(frozen=True)
class Statistics:
    """Taken without stopping the engine, so while it works the figures may be a step apart."""

    running: int  # prompts
    waiting: int
    page_size: int  # tokens
    held_pages: int  # in use by a request or a branch
    cached_pages: int  # kept for a later prompt with the same start, until the room is needed
    free_pages: int
    step_seconds: float = 0.0  # that the step under way has taken so far


def statistics_of(thread: EngineThread) -> Statistics:
    if (engine := thread.engine) is None:
        raise UmbelError("The model is closed. Load it again.")
    runner = getattr(engine, "runner", None)  # which an engine that is ending lets go of
    if failure := getattr(runner, "failure", None):  # one that is split over ranks can lose one
        raise UmbelError(failure)
    pages = engine.pool.counts
    running, size = sum(not request.ended for request in engine.running), engine.pool.page_size
    counts = pages.held, pages.cached, pages.free
    return Statistics(running, engine.waiting, size, *counts, thread.step_seconds)
