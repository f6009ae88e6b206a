"""nanoGPT's ckpt.pt: GPT-2 with an exact GELU, optional biases and untransposed matrices."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from umbel.checkpoints.families import parse_config
from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import LayerCount, Size
from umbel.checkpoints.families.gpt2 import Gpt2
from umbel.checkpoints.files import is_there
from umbel.checkpoints.named_tokenizers import GPT2_SIZE, open_tokenizer
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer
from umbel.checkpoints.training.base import TrainingConfig, files_near, setting
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture


class NanoGpt(TrainingConfig):
    prefix = Gpt2.prefix
    ignored = Gpt2.ignored
    places: ClassVar[dict[str, Stored]] = {role: Stored(p.name) for role, p in Gpt2.places.items()}

    vocab_size: Size = 50304
    block_size: Size = 1024
    n_embd: Size
    n_layer: LayerCount = 12
    n_head: Size = 12
    bias: bool = True

    def architecture(self) -> Architecture:
        sizes = self.model_dump(include={"vocab_size", "n_embd", "n_layer", "n_head"})
        gpt2 = Gpt2(**sizes, n_positions=self.block_size, activation_function="gelu")
        return replace(gpt2.architecture(bias=self.bias), family="nanogpt")


def open_nanogpt(path: Path, contents: Contents) -> SavedModel:
    config = parse_config(NanoGpt, contents.fields["model_args"], path)
    dataset = setting(contents.fields, "config", "dataset") or "<dataset>"
    tokenizer = partial(_tokenizer, path, f"data/{dataset}/meta.pkl", config.vocab_size)
    return saved_model(path, config, contents.tensors, tokenizer, start_text="\n")


def _tokenizer(path: Path, in_data: str, vocab_size: int) -> TokenizerFiles:
    beside = path.with_name("meta.pkl")
    if meta := beside if is_there(beside) else next(files_near(path.parent, in_data), None):
        return read_tokenizer(meta)
    if vocab_size < GPT2_SIZE:
        raise CheckpointError(
            f"{path} has a vocabulary of its own, of {vocab_size} tokens, but there is no meta.pkl "
            f"beside it and no {in_data}. Name that file with the tokenizer option."
        )
    return open_tokenizer("gpt2")
