"""What the training formats share."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from umbel.checkpoints.families.base import Family

# Settings of training, and those whose effect the tensors show.
_HARMLESS = re.compile(
    r"drop|device|dtype|flash|init|seed|checkpoint|compile|batch|(^|_)(name|bias|lr|cache)$"
    r"|(^|_)(tie|tied|tying)(_|$)|^(padding_index|pad_token_id|multiple_of)$"
)


class TrainingConfig(Family):
    """People edit these scripts, so a setting that Umbel does not know may change the model."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _nothing_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and not _HARMLESS.search(name):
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


def setting(fields: dict[str, Any], group: str, name: str) -> Any:
    values = fields.get(group)
    return values.get(name) if isinstance(values, dict) else None
