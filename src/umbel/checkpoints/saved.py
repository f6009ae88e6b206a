"""A model as some format saved it, before its parts are checked against each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from umbel.checkpoints.families.base import Conventions, Family, TokenIds
from umbel.checkpoints.files import Fields
from umbel.checkpoints.naming import bare_tensors
from umbel.checkpoints.tokenizer_files import TokenizerFiles
from umbel.model.weights import Tensor

FindTokenizer: TypeAlias = Callable[[], TokenizerFiles]


@dataclass(frozen=True)
class SavedModel:
    origin: Path  # the weights file
    config: Family
    tensors: dict[str, Tensor]  # under the names of the config's `places`
    find_tokenizer: FindTokenizer  # not called if the user names another
    conventions: Conventions
    special_tokens: Sequence[str] | None = None  # for a vocabulary file, which does not mark them
    token_ids: TokenIds = field(default_factory=TokenIds)  # these come before the config's
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # for `model_defaults`
    start_text: str | None = None  # what an empty prompt stands for
    chat_template: str | None = None
    folder: Path = Path()
    adapter: Path | None = None  # that is merged into the tensors
    # The config and the tensors as the model's files have them, and then its adapter's.
    stored: tuple[tuple[Fields, dict[str, Tensor]], ...] = ()

    @property
    def adapter_folder(self) -> Path | None:
        return self.adapter.parent if self.adapter and self.adapter.is_file() else self.adapter


def saved_model(
    origin: Path, config: Family, tensors: dict[str, Tensor], tokenizer: FindTokenizer, **rest: Any
) -> SavedModel:
    """From the tensors as a file names them."""
    bare = bare_tensors(config, tensors, origin)
    return SavedModel(origin, config, bare, tokenizer, config.conventions, **rest)
