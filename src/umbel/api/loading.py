"""`load`: a checkpoint, a back end and a runner for it, and an engine on that."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple, Unpack

from umbel.api.drafts import check_draft, describe_draft
from umbel.api.info import LoadedRunner, describe
from umbel.api.language_model import LanguageModel
from umbel.arguments import LoadArgs
from umbel.backends.native.runner import NativeRunner
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.memory import check_memory, warn_of_widening
from umbel.errors import CheckpointError, OptionError, warn
from umbel.extras import require
from umbel.model.precision import precisions
from umbel.model.quantised import PACKED, QUANTISED
from umbel.options import LoadOptions
from umbel.protocols import Runner

# NVIDIA's driver, the same under WSL, and AMD's, whose GPUs PyTorch also calls cuda.
_GPU_FILES = "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"


class Placement(NamedTuple):
    backend: Literal["native", "torch"]
    device: str


def place(options: LoadOptions, home: str | None = None) -> Placement:
    """`home` is the device of a live module, which device="auto" then stays on."""
    for_torch = {
        f"device={options.device!r}": options.device not in ("auto", "cpu"),
        f"tensor_parallel={options.tensor_parallel}": options.tensor_parallel > 1,
        "compile=True": options.compile,
        f"kernels={options.kernels!r}": options.kernels != "auto",
        f"backend={options.backend!r}": options.backend in ("torch", "transformers"),
    }
    for_native = {
        "backend='native'": options.backend == "native",
        f"dtype={options.dtype!r}": options.dtype in ("int8", "int4"),
    }
    needs_torch, needs_native = (
        next((option for option, given in wishes.items() if given), None)
        for wishes in (for_torch, for_native)
    )
    if needs_torch and needs_native:
        raise OptionError(
            f"{needs_native} is for the native back end, and {needs_torch} for PyTorch's, which "
            "runs float32, bfloat16 and float16. Leave one out."
        )
    if options.draft and options.tensor_parallel > 1:
        raise OptionError("draft cannot be used with tensor_parallel. Leave one out.")
    if needs_native:
        return Placement("native", "cpu")
    if needs_torch:
        require("torch", needs_torch, OptionError)
    device = options.device
    if device == "auto":
        device = home or ("cuda" if _has_cuda() else "cpu")
    return Placement("torch" if needs_torch or device != "cpu" else "native", device)


def _has_cuda() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(Path(file).exists() for file in _GPU_FILES) or not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def load(source: str | os.PathLike[str], **options: Unpack[LoadArgs]) -> LanguageModel:
    """Open a model by hub name, Ollama name, folder or file. See docs/python.md."""
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"source={source!r}: should be a hub name or a path.")
    name, settings = os.fspath(source), LoadOptions.parse(options)
    model = _open(name, settings)
    try:
        for adapter, adapter_source in (settings.lora or {}).items():
            model.load_adapter(adapter_source, adapter)
    except BaseException:
        model.close()
        raise
    return model


def _open(name: str, settings: LoadOptions) -> LanguageModel:
    placement, gpu = place(settings), None
    if placement.backend == "torch":
        from umbel.api import torch_loading  # only this back end pays for importing PyTorch

        device = torch_loading.check_devices(settings, placement.device)  # before any download
        gpu = torch_loading.gpu_memory(device)
    checkpoint = open_checkpoint(name, settings.model_copy(update={"device": placement.device}))
    config, dtype = checkpoint.saved.config, _dtype(checkpoint, settings, placement)
    if isinstance(config, FallbackConfig):
        from umbel.api import transformers_loading

        check_memory(name, config.blueprint.parameters, dtype, gpu=gpu, falls_back=True)
        return transformers_loading.start(name, checkpoint, settings, placement.device, dtype)
    if settings.backend == "transformers":
        raise OptionError(
            f"backend='transformers' cannot apply to {name}, which is a training script's "
            "checkpoint. Leave it out."
        )
    chosen = precisions(checkpoint.architecture, checkpoint.weights, dtype)
    check_memory(name, chosen, dtype, precisions=chosen, gpu=gpu, ranks=settings.tensor_parallel)
    if settings.dtype == "auto":
        warn_of_widening(name, checkpoint.weights, chosen)
    elif dtype in ("int8", "int4") and checkpoint.dtype in QUANTISED:
        warn(
            f"{name} is in {checkpoint.dtype}, so dtype={dtype!r} quantises it a second time, "
            "which adds to its errors."
        )
    # The draft goes first, since on a GPU the model's cache takes most of what is left.
    draft = _start_draft(checkpoint, settings, placement)
    loaded = start(name, checkpoint, settings, placement)
    info = describe(name, checkpoint, settings, loaded)
    return LanguageModel(
        checkpoint, loaded.runner, info, describe_draft(*draft, loaded.runner) if draft else None
    )


def _start_draft(
    target: Checkpoint, given: LoadOptions, placement: Placement
) -> tuple[str, Checkpoint, Runner] | None:
    """On the model's device, and on a CPU in 8 bits at most."""
    if not (name := given.draft):
        return None
    if placement.device == "cpu":
        placement, shared = Placement("native", "cpu"), {"threads", "cache_memory"}
    else:
        shared = {"threads", "cache_memory", "kernels", "dtype"}
    settings = LoadOptions.parse(given.model_dump(include=shared) | {"device": placement.device})
    checkpoint = open_checkpoint(name, settings)
    check_draft(name, checkpoint, target)
    if placement.backend == "native" and checkpoint.dtype not in PACKED:
        settings = settings.model_copy(update={"dtype": "int8"})
    return name, checkpoint, start(name, checkpoint, settings, placement, modest=True).runner


def start(
    source: str,
    checkpoint: Checkpoint,
    settings: LoadOptions,
    placement: Placement,
    *,
    modest: bool = False,
) -> LoadedRunner:
    """A `modest` runner leaves most of a GPU's memory to others."""
    dtype = _dtype(checkpoint, settings, placement)
    if placement.backend == "torch":
        from umbel.api import torch_loading

        return torch_loading.start(source, checkpoint, settings, placement.device, dtype, modest)
    try:
        model, weights = checkpoint.architecture, checkpoint.weights
        runner = NativeRunner(model, weights, dtype, settings.threads, settings.cache_memory)
    except MemoryError:
        raise CheckpointError(
            f"{source} has {checkpoint.parameters:,} parameters, and the system refused the memory "
            f"for them in {dtype}. Use a narrower dtype or a smaller model."
        ) from None
    sizes = runner.weight_bytes, runner.cache_bytes
    where = "cpu", runner.isa, runner.threads
    return LoadedRunner(runner, "native", dtype, *where, *sizes, "native", bit_identical=True)


def _dtype(checkpoint: Checkpoint, settings: LoadOptions, placement: Placement) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if checkpoint.dtype in QUANTISED:
        return checkpoint.dtype if placement.backend == "native" else "bfloat16"
    return checkpoint.dtype if checkpoint.dtype in ("bfloat16", "float16") else "float32"
