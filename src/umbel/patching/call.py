"""A call of `generate`, as transformers itself reads it, with its defaults and its errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

# Beside the settings of a GenerationConfig. Any other argument is for the model's forward pass.
_TAKEN = {"inputs", "input_ids", "attention_mask", "decoder_input_ids", "generation_config"}
_TAKEN |= {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"}
_TAKEN |= {"tokenizer", "use_model_defaults"}
_TAKEN |= {"labels"}  # Seq2SeqTrainer passes them, and `generate` drops them
# Settings that need the model's own forward pass or cache, and their values that do not.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "guidance_scale": (1,),
    "token_healing": (False,),
    "assistant_early_exit": (),
    "use_mtp": (False,),
    "cache_implementation": ("dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window"),
}


class CannotHonourError(Exception):
    """Its message names the part of a call that only the original `generate` can serve."""


@dataclass(frozen=True)
class GenerateCall:
    config: Any  # a GenerationConfig, with every default settled
    processors: Any  # a LogitsProcessorList: the config's and the caller's
    criteria: Any  # a StoppingCriteriaList, likewise
    input_ids: torch.Tensor  # [prompts * copies, time]: the decoder's, with their padding
    prompts: list[list[int]]  # without padding: the encoder's, if there is one
    has_encoder: bool
    given: Mapping[str, Any]  # the caller's own arguments

    @property
    def copies(self) -> int:
        """Rows for each prompt: beams or samples."""
        return len(self.input_ids) // len(self.prompts)

    @property
    def width(self) -> int:
        return self.input_ids.shape[1]

    @property
    def new_tokens(self) -> int:
        return int(self.config.max_length) - self.width

    @property
    def total_tokens(self) -> int:
        """In the decoder's longest sequence, if nothing ends it."""
        return self.new_tokens + (self.width if self.has_encoder else max(map(len, self.prompts)))

    @property
    def leading_tokens(self) -> set[int]:
        """Each row's first, and any padding on its left."""
        if self.has_encoder:
            return set(self.input_ids[:, 0].tolist())
        rows = zip(self.input_ids[:: self.copies].tolist(), self.prompts, strict=True)
        return {token for row, prompt in rows for token in row[: len(row) - len(prompt) + 1]}

    @property
    def start_token(self) -> int | None:
        return int(self.input_ids[0, 0]) if self.has_encoder else None


class StandIn(GenerationMixin):  # type: ignore[misc]
    """Takes a model's place in transformers' own code, so that the model is never altered."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Reader(StandIn):
    """Its `generate` computes nothing, and returns what the decoding loop would have been given."""

    def get_encoder(self) -> torch.nn.Module:
        return _IdsAsStates()

    def _prepare_cache_for_generation(self, *_: object, **__: object) -> None:
        pass

    def _sample(self, input_ids: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, Any]:
        return input_ids, arguments

    _beam_search = _assisted_decoding = _sample


class _IdsAsStates(torch.nn.Module):
    def forward(self, input_ids: torch.Tensor, **_: object) -> Any:
        return BaseModelOutput(last_hidden_state=input_ids)


def setting(model: Any, given: Mapping[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = given.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def read_call(model: Any, given: Mapping[str, Any]) -> GenerateCall:
    """It draws no random number and tells the streamer nothing, so the original can still run."""
    for obstacle in _obstacles(model, given):
        raise CannotHonourError(obstacle)
    input_ids, prepared = _Reader(model).generate(**{**given, "streamer": None})
    config, has_encoder = prepared["generation_config"], model.config.is_encoder_decoder
    if prepared.get("synced_gpus"):
        raise CannotHonourError("synced_gpus")
    if config.num_beams > 1 and given.get("streamer") is not None:
        raise CannotHonourError("streamer with num_beams")
    if has_encoder and len(input_ids[:, 0].unique()) > 1:
        raise CannotHonourError("a decoder_start_token_id for each row")
    ids = prepared["encoder_outputs"].last_hidden_state if has_encoder else input_ids
    copies = max(config.num_beams, config.num_return_sequences)
    prompts = _unpadded(ids, prepared.get("attention_mask"))[::copies]
    lists = prepared["logits_processor"], prepared["stopping_criteria"]
    return GenerateCall(config, *lists, input_ids, prompts, has_encoder, given)


def _obstacles(model: Any, given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        is_set = value is not None and value is not False
        if is_set and name not in _TAKEN and not hasattr(model.generation_config, name):
            yield name
    for name, harmless in _HARMLESS.items():
        if (value := setting(model, given, name)) not in (None, *harmless):
            yield f"{name}={value!r}"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        yield "a replaced prepare_inputs_for_generation, as in prompt tuning"
    for name, part in model.named_modules():
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if "adapter_names" in getattr(hook, "keywords", ()):  # PEFT hands it on in a partial
                yield "adapter_names"
            elif not _is_bookkeeping(hook):
                yield f"the forward hook on {name or 'the model'}"


def _is_bookkeeping(hook: object) -> bool:
    """transformers and PEFT leave these on a model, for training and for output_hidden_states."""
    return getattr(hook, "__name__", "").startswith(("make_inputs_require_grad", "output_captur"))


def _unpadded(ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    if not ids.numel():
        raise CannotHonourError("empty input_ids")
    rows: list[list[int]] = ids.tolist()
    if mask is None:
        return rows
    real = mask.cpu().bool()  # [rows, time]
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    if real.shape != ids.shape or (runs != 1).any():
        raise CannotHonourError("an attention_mask that marks more than padding at the edges")
    spans = zip(real.int().argmax(1).tolist(), real.sum(1).tolist(), strict=True)
    return [row[first : first + count] for row, (first, count) in zip(rows, spans, strict=True)]
