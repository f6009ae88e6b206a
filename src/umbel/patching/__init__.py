"""`patch`: transformers' `generate`, run by Umbel. The other files import transformers."""

from typing import Any, TypeVar, Unpack

from umbel.arguments import FromTorchArgs
from umbel.errors import OptionError
from umbel.extras import require

Patchable = TypeVar("Patchable")


def patch(model: Patchable, tokenizer: Any = None, **options: Unpack[FromTorchArgs]) -> Patchable:
    """Make `model.generate` run on Umbel, with transformers' arguments and results.

    Returns the same model. The tokenizer is for `stop_strings`, and the options are `from_torch`'s.
    """
    require("transformers", "patch", OptionError)
    from umbel.patching.generate import PatchedGenerate, generator_in

    if options.get("chat_template") is not None:
        raise OptionError("patch has no use for chat_template: generate takes token ids.")
    inner = generator_in(model)
    inner.generate = PatchedGenerate(inner, tokenizer, options)
    return model


def unpatch(model: Patchable) -> Patchable:
    """Give the model its own `generate` back, and free what Umbel held for it."""
    require("transformers", "unpatch", OptionError)
    from umbel.patching.generate import PatchedGenerate, generator_in

    inner = generator_in(model)
    if isinstance(inner.generate, PatchedGenerate):
        del inner.generate
    return model
