"""Opens a checkpoint, and checks that its parts fit together."""

import os
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path

from umbel.checkpoints.families import GENERATION_CONFIG, read_config
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import read_fields, read_text
from umbel.checkpoints.locate import locate
from umbel.checkpoints.naming import match_weights
from umbel.checkpoints.safetensors_files import read_tensors
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer
from umbel.errors import CheckpointError, OptionError
from umbel.model.architecture import Architecture
from umbel.model.weights import Weights
from umbel.options import LoadOptions
from umbel.text.chat import ChatTemplate
from umbel.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: Architecture
    weights: Weights
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    eos_token_ids: tuple[int, ...]
    bos_token_id: int | None

    @property
    def parameters(self) -> int:
        return sum(prod(tensor.shape) for tensor in self.weights.values())

    @property
    def dtype(self) -> str:
        """The precision of most of the weights."""
        sizes = Counter[str]()
        for tensor in self.weights.values():
            sizes[tensor.dtype] += prod(tensor.shape)
        return sizes.most_common(1)[0][0]


def open_checkpoint(source: str, options: LoadOptions) -> Checkpoint:
    """The weights themselves are not read yet."""
    files = locate(
        source,
        checkpoint=options.checkpoint,
        tokenizer=options.tokenizer,
        revision=options.revision,
    )
    config = read_config(files.folder)
    architecture, weights = match_weights(config, read_tensors(files.weights), files.folder)
    text = read_tokenizer(files.tokenizer)
    if text.tokenizer.size > architecture.vocab_size:
        raise CheckpointError(
            f"{files.tokenizer} has {text.tokenizer.size} tokens, but the model only "
            f"{architecture.vocab_size}. Give the tokenizer that the model was trained with."
        )

    def first_known(*choices: int | list[int] | None) -> list[int]:
        """A config that leaves its family's default ids in place may point past the vocabulary."""
        lists = ([ids] if isinstance(ids, int) else ids or [] for ids in choices)
        known = ([i for i in ids if 0 <= i < architecture.vocab_size] for ids in lists)
        return next(filter(None, known), [])

    generation = read_fields(files.folder / GENERATION_CONFIG, TokenIds)
    eos = first_known(generation.eos_token_id, config.eos_token_id, text.eos_token_id)
    bos = first_known(
        generation.bos_token_id,
        config.bos_token_id,
        text.bos_token_id,
        list(text.tokenizer.special_tokens),
    )
    template = _chat_template(options.chat_template, text)
    return Checkpoint(
        files.folder,
        architecture,
        weights,
        text.tokenizer,
        template,
        tuple(eos),
        next(iter(bos), None),
    )


def _chat_template(given: str | None, text: TokenizerFiles) -> ChatTemplate | None:
    source = given or text.chat_template
    if given and os.path.isfile(given):  # noqa: PTH113 - Path's own raises for a long template
        source = read_text(Path(given))
    elif given is not None and "{{" not in given and "{%" not in given:
        raise OptionError(f"chat_template={given!r} is neither a file nor a Jinja template.")
    return ChatTemplate(source, text.tokenizer, text.named_tokens) if source else None
