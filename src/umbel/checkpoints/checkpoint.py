"""Opens a checkpoint, and checks that its parts fit together."""

import os
from collections import Counter
from copy import copy
from dataclasses import dataclass
from math import prod
from pathlib import Path

from umbel.checkpoints.fallback_config import FallbackConfig
from umbel.checkpoints.files import read_text
from umbel.checkpoints.holes import warn_of_holes
from umbel.checkpoints.named_tokenizers import open_tokenizer
from umbel.checkpoints.naming import match_weights
from umbel.checkpoints.opening import open_saved_model
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.token_ids import OutputRules, SpecialIds
from umbel.checkpoints.tokenizer_files import TokenizerFiles, with_settings_of
from umbel.errors import CheckpointError, OptionError, warn
from umbel.model.architecture import Architecture
from umbel.model.quantised import QUANTISED
from umbel.model.weights import Weights
from umbel.options import LoadOptions
from umbel.text.chat import ChatTemplate
from umbel.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    saved: SavedModel
    architecture: Architecture
    weights: Weights
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    eos_token_ids: tuple[int, ...]
    bos_token_id: int | None  # with an encoder, the decoder's first token
    output_rules: OutputRules
    response_template: object
    text: TokenizerFiles  # as its files have it
    options: LoadOptions

    @property
    def parameters(self) -> int:
        return sum(prod(tensor.shape) for tensor in self.weights.values())

    @property
    def dtype(self) -> str:
        """The precision of most of the weights, or of most of those that are quantised."""
        sizes = Counter[str]()
        for tensor in self.weights.values():
            sizes[tensor.dtype] += prod(tensor.shape)
        return max(sizes, key=lambda dtype: (dtype in QUANTISED, sizes[dtype]))


def open_checkpoint(source: str, options: LoadOptions, *, again: bool = False) -> Checkpoint:
    """Of the weights only a few rows are read, and none if it is opened `again`."""
    saved = open_saved_model(source, options)
    if isinstance(saved.config, FallbackConfig):
        from umbel.checkpoints.transformers_parts import with_parts

        saved = with_parts(saved, saved.config)
        return assemble(saved, options, saved.config.architecture(), saved.stored[0][1])
    checkpoint = assemble(saved, options, *match_weights(saved.config, saved.tensors, saved.origin))
    if not again:
        warn_of_holes(saved, checkpoint.architecture, checkpoint.tokenizer)
    return checkpoint


def assemble(
    saved: SavedModel, options: LoadOptions, architecture: Architecture, weights: Weights
) -> Checkpoint:
    """Add the tokenizer, the chat template and the special ids."""
    text = _tokenizer(saved, options.tokenizer, architecture.vocab_size)
    ids, tokenizer = SpecialIds(saved, architecture.vocab_size), copy(text.tokenizer)
    tokenizer.closes_text = bool(architecture.encoder)  # on a copy, since it may be the caller's
    template = _chat_template(options.chat_template, saved, text)
    if architecture.encoder:
        start, rules = ids.decoder_start(), ids.output_rules()
    else:
        start, rules = ids.prompt_start(text), OutputRules()
    ends = ids.ends(text)
    replies = text.response_template
    return Checkpoint(
        saved,
        architecture,
        weights,
        tokenizer,
        template,
        ends,
        start,
        rules,
        replies,
        text,
        options,
    )


def _tokenizer(saved: SavedModel, given: str | None, vocab_size: int) -> TokenizerFiles:
    text = open_tokenizer(given, saved.special_tokens) if given else saved.find_tokenizer()
    if saved.adapter_folder and not given:
        text = with_settings_of(saved.adapter_folder, text)
    size = text.tokenizer.size
    # A token that was added and never trained, such as a <pad>, harms only a prompt that has it.
    if not all(map(text.tokenizer.is_added, range(vocab_size, size))):
        raise CheckpointError(
            f"{text.origin} has {size} tokens, but the model only {vocab_size}. "
            "Give the tokenizer that the model was trained with."
        )
    if 2 * size < vocab_size:
        warn(f"{text.origin} has only {size} of the model's {vocab_size} tokens. Is it its own?")
    return text


def _chat_template(
    given: str | None, saved: SavedModel, text: TokenizerFiles
) -> ChatTemplate | None:
    source = given or saved.chat_template or text.chat_template
    if given and os.path.isfile(given):  # noqa: PTH113 - Path's own raises for a long template
        source = read_text(Path(given))
    elif given is not None and "{{" not in given and "{%" not in given:
        raise OptionError(f"chat_template={given!r} is neither a file nor a Jinja template.")
    return ChatTemplate(source, text.tokenizer, text.named_tokens) if source else None
