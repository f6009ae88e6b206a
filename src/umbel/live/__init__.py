"""`from_torch`: a model that exists as a module in memory. The other files import PyTorch."""

from typing import Any, Unpack

from umbel.api.language_model import LanguageModel
from umbel.arguments import FromTorchArgs, Int
from umbel.errors import OptionError
from umbel.extras import require
from umbel.options import LoadOptions, Options

FOR_FILES = "checkpoint", "adapter", "lora", "draft", "revision", "tensor_parallel"


def from_torch(
    module: Any,
    tokenizer: Any,
    *,
    context_length: Int | None = None,
    **options: Unpack[FromTorchArgs],
) -> LanguageModel:
    """Generate from a live torch module. Each call sees its weights as they are then.

    `context_length` is the most tokens that the module can take at once.
    """
    settings = LoadOptions.parse(options)
    context = Options.parse({"context_length": context_length}).context_length
    for name in FOR_FILES:
        if getattr(settings, name) != LoadOptions.model_fields[name].default:
            raise OptionError(f"{name} is for umbel.load, not from_torch or patch. Leave it out.")
    if not callable(module):
        raise OptionError(
            f"module is a {type(module).__name__}, which cannot be called. Give a torch module, "
            "or open files with umbel.load."
        )
    require("torch", "from_torch", OptionError)
    from umbel.live.model import LiveModel, LiveModule

    return LiveModel(LiveModule(module, tokenizer, settings, context))
