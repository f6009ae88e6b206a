"""A model as some format saved it, before its parts are checked against each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from umbel.checkpoints.families.base import Family, TokenIds
from umbel.checkpoints.files import Fields
from umbel.checkpoints.tokenizer_files import TokenizerFiles
from umbel.model.weights import Tensor

# A model's config and tensors as its files have them, and then its adapter's.
AsStored: TypeAlias = tuple[tuple[Fields, dict[str, Tensor]], ...]


@dataclass(frozen=True)
class Conventions:
    """How the model's own code prompts it."""

    slides: bool = False  # past the context's edge
    parse_special: bool = True
    any_length: bool = False  # the context's length is a habit, and no limit
    frame: tuple[str, str] | None = None  # what stands before and after a text prompt

    def framed(self, prompt: str) -> str:
        if self.frame is None or prompt.startswith(self.frame[0].partition(">")[0]):
            return prompt
        return prompt.join(self.frame)


@dataclass(frozen=True)
class SavedModel:
    origin: Path  # the weights file
    config: Family
    tensors: dict[str, Tensor]  # under the names of the config's `places`
    find_tokenizer: Callable[[], TokenizerFiles]  # not called if the user names another
    special_tokens: Sequence[str] | None = None  # for a vocabulary file, which does not mark them
    token_ids: TokenIds = field(default_factory=TokenIds)  # these come before the config's
    start_text: str | None = None  # what an empty prompt stands for
    chat_template: str | None = None
    conventions: Conventions = field(default_factory=Conventions)
    stored: AsStored = ()
