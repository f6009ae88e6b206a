"""What stands in for a model's `generate`, and chooses the way that each call runs."""

import inspect
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from umbel.api.language_model import LanguageModel
from umbel.arguments import FromTorchArgs
from umbel.errors import OptionError, warn
from umbel.live import from_torch
from umbel.live.weights import unwrapped, without_peft
from umbel.patching.call import CannotHonourError, GenerateCall, read_call, setting
from umbel.patching.stepwise import run_stepwise
from umbel.patching.translated import run_translated
from umbel.text.tokenizer import Tokenizer

_SIGNATURE = inspect.signature(GenerationMixin.generate)


def generator_in(model: object) -> Any:
    """The transformers model that PEFT and torch.compile hand their calls of `generate` to."""
    inner = without_peft(unwrapped(model))
    if not isinstance(inner, GenerationMixin):
        raise OptionError(
            f"model is a {type(inner).__name__}, and not a transformers model with generate. "
            "For any other module, use umbel.from_torch."
        )
    return inner


class PatchedGenerate:
    def __init__(self, model: Any, tokenizer: Any, options: FromTorchArgs) -> None:
        is_usual = getattr(model.generate, "__func__", None) is GenerationMixin.generate
        if not is_usual and not isinstance(model.generate, PatchedGenerate):
            name = type(model).__name__
            raise OptionError(f"This {name} has a generate of its own, which Umbel cannot follow.")
        self._model, self._tokenizer, self._options = model, tokenizer, options
        self._started: tuple[object, LanguageModel] | None = None
        self.language_model()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model starts an engine of its own, on its own weights."""
        return vars(self) | {"_started": None}

    def language_model(self) -> LanguageModel:
        """It follows the weights' values by itself. A moved, cast or resized model gets another."""
        model, vocab_size = self._model, self._model.config.get_text_config().vocab_size
        form = model.device, model.dtype, vocab_size
        if self._started is None or self._started[0] != form:
            # The same layers. But the engine's thread must not keep this object alive through the
            # model, and each call settles its own forced and banned tokens.
            twin = copy(model)
            twin.generate, twin.generation_config = None, GenerationConfig()
            self._started = form, from_torch(twin, _IdsOnly(vocab_size), **self._options)
        return self._started[1]

    @torch.no_grad()
    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        _, *named = _SIGNATURE.bind(self._model, *positional).arguments.items()
        given = dict(**dict(named), **keywords)  # which refuses a name that is given twice
        if given.get("tokenizer") is None and setting(self._model, given, "stop_strings"):
            given["tokenizer"] = self._tokenizer
        try:
            call = read_call(self._model, given)
            lm = self._able_to_run(call)
        except CannotHonourError as error:
            cause = str(error)
        else:
            result = run_translated(lm, call)
            return run_stepwise(lm, self._model, call) if result is None else result
        warn(f"Umbel cannot honour {cause}, so transformers' own generate runs this call.")
        return GenerationMixin.generate(self._model, **given)

    def _able_to_run(self, call: GenerateCall) -> LanguageModel:
        lm = self.language_model()
        if lm.info.backend == "the module, with no cache":
            raise CannotHonourError(f"the cache of {lm.info.source}")
        if call.total_tokens > lm.context_length:
            name = "max_new_tokens" if call.config.max_new_tokens else "max_length"
            raise CannotHonourError(f"a {name} that passes the context of {lm.context_length}")
        return lm


class _IdsOnly(Tokenizer):
    """`generate` has no text, and may draw any id of a padded vocabulary."""

    def __init__(self, size: int) -> None:
        self.description, self.size, self.special_tokens = "token ids", size, {}

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        return [part for part in parts if isinstance(part, int)]

    def token_bytes(self, token: int) -> bytes:
        return b""
