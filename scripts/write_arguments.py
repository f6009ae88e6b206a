"""Writes src/umbel/arguments.py from the options' definitions. `make format` runs it.

Type checkers cannot derive a `TypedDict` from a pydantic model, so they get one in writing.
"""

from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from umbel.compatibility import TAKES
from umbel.live import FOR_FILES
from umbel.options import LoadOptions, Options

TARGET = Path(__file__).parents[1] / "src/umbel/arguments.py"

HEADER = '''\
"""Each call's options, for editors. scripts/write_arguments.py writes this from options.py."""

from collections.abc import Callable, Collection, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

import numpy as np
from pydantic import BaseModel

if TYPE_CHECKING:
    import torch

Int: TypeAlias = int | np.integer[Any]
Float: TypeAlias = float | np.floating[Any] | Int
'''

# What each validator that runs before the type check takes besides the option's own type.
# {item} is the type of a list's items.
ALSO_TAKES = {
    "_schema_as_data": "str | type[BaseModel]",
    "_one_or_several": "{item}",
    "_words": "str",
    "_tools_as_data": "Collection[Mapping[str, Any] | Callable[..., Any]]",
    "_size_in_bytes": "float | str",
    "_known_device": "torch.device",
}
BATCH = {
    "per_prompt": "Collection[Mapping[str, Any] | None] | None",
    "attention_mask": "Collection[Int] | Collection[Collection[Int]] | None",
    "pad_id": "Int | None",
}
PLAIN = {int: "Int", float: "Float", bool: "bool", str: "str", Any: "Any", NoneType: "None"}


def spelt(kind: Any) -> str:
    """The type of what a caller may pass for a value of this type."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelt(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(spelt(part) for part in parts if part is not NoneType)
    if origin is Literal:
        return f"Literal{list(parts)}".replace("'", '"')
    if origin is list:
        return f"Collection[{spelt(parts[0])}]"
    if origin is dict:  # a Mapping's keys must match exactly, and an id may be int, NumPy's or text
        return f"Mapping[{'str' if parts[0] is str else 'Any'}, {spelt(parts[1])}]"
    if origin is Callable:
        return str(kind).replace("collections.abc.", "").replace("typing.", "")
    return PLAIN[kind]


def types_of(model: type[BaseModel]) -> dict[str, str]:
    validators = model.__pydantic_decorators__.field_validators
    types = {}
    for name, field in model.model_fields.items():
        kinds = [own := spelt(field.annotation)]
        for key, validator in validators.items():
            if name in validator.info.fields and key in ALSO_TAKES:
                kinds.append(ALSO_TAKES[key].format(item=own.partition("[")[2][:-1]))
        if kinds[-1].startswith(own[:-1] + " | "):  # it includes the option's own type
            del kinds[0]
        if model is LoadOptions and kinds == ["str"]:
            kinds.append("PathLike[str]")
        union = " | ".join([*kinds, "None"])
        types[name] = f'"{union}"' if "torch." in union else union
    return types


def source() -> str:
    types = BATCH | types_of(Options) | types_of(LoadOptions)
    decoding = TAKES["generate"] | TAKES["beam_search"]  # with `width`, one is the other
    loading = set(LoadOptions.model_fields)
    # Each class's bases, and all its options. Predictor has a `seed` of its own, and no batch.
    classes = {
        "_ForBatches": ([], set(BATCH)),
        "_Prompt": ([], TAKES["prefill"]),
        "_Common": (["_Prompt"], decoding & TAKES["score"]),
        "_Decoding": (["_Common"], decoding - {"seed"}),
        "GenerateArgs": (["_Decoding", "_ForBatches"], decoding),
        "ScoreArgs": (["_Common", "_ForBatches"], TAKES["score"]),
        "PerplexityArgs": (["_ForBatches"], TAKES["perplexity"]),
        "PrefillArgs": (["_Prompt", "_ForBatches"], TAKES["prefill"]),
        "PredictorArgs": (["_Decoding"], (decoding | TAKES["score"]) - {"seed"}),
        "FromTorchArgs": ([], loading - {"tokenizer", *FOR_FILES}),
        "LoadArgs": (["FromTorchArgs"], loading),
    }
    text = HEADER
    for title, (bases, names) in classes.items():
        own = names.difference(*(classes[base][1] for base in bases))
        text += f"\n\nclass {title}({', '.join(bases) or 'TypedDict'}, total=False):\n"
        lines = [f"    {name}: {kind}\n" for name, kind in types.items() if name in own]
        text += "".join(lines) or "    pass\n"
    return text


if __name__ == "__main__":
    TARGET.write_text(source())
