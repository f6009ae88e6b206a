"""What the training formats share."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from umbel.checkpoints.families.base import Conventions, Family

# Settings of training, and those whose effect the tensors show.
_HARMLESS = re.compile(
    r"(.*_)?(dropout|pdrop|device|dtype|flash|init|initializer|seed|checkpoint(ing)?|ckpt|compile"
    r"|batch|lr|learning|warmup|optimizer|adamw?|grad|gradient|iters|iterations|steps|epochs|eval"
    r"|wandb|resume|tie|tied|tying)(_.*)?|(train|val)_(data|file|split)"
    r"|.*_(drop|cache|path|dir)|(log|save)_(every|interval)|((model|run|experiment)_)?name"
    r"|((use|qkv|linear|attention|mlp|ffn)_)?bias|drop_(rate|prob)|weight_decay|beta[s12]|dataset"
    r"|padding_index|pad_token_id|multiple_of|max_seq_len"
)


class TrainingConfig(Family):
    """People edit these scripts, so a setting that Umbel does not know may change the model."""

    model_config = ConfigDict(extra="allow")
    conventions = Conventions(slides=True)

    @model_validator(mode="after")
    def _nothing_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and not _HARMLESS.fullmatch(name):
                raise ValueError(
                    f"its setting {name} is unknown, and may change the arithmetic. "
                    "If it does not, remove it"
                )
        return self


def files_near(folder: Path, relative: str) -> Iterator[Path]:
    """Where a path may lead that is relative to wherever training ran."""
    for root in folder, *folder.resolve().parents, Path.cwd():
        if os.path.isfile(root / relative):  # noqa: PTH113 - Path's own raises for a long name
            yield root / relative


def setting(fields: dict[str, Any], group: str, name: str) -> str | None:
    values = fields.get(group)
    value = values.get(name) if isinstance(values, dict) else None
    return value if isinstance(value, str) else None
