"""What a family must say."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, field_validator

from umbel.checkpoints.files import Fields
from umbel.model.architecture import Activation, Architecture

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

Size = Annotated[int, Field(ge=1, le=2**24)]
LayerCount = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
HubActivation = Annotated[
    Activation, BeforeValidator(lambda name: _ACTIVATIONS.get(str(name), name))
]


class Stored(NamedTuple):
    """Where a file keeps a tensor."""

    name: str
    transposed: bool = False  # as (inputs, outputs)
    part: int = 0  # of a fused tensor
    parts: int = 1


class TokenIds(Fields):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class Family(TokenIds):
    """A config.json. Defaults are those of transformers, which leaves them out of some files."""

    prefix: ClassVar[str]  # on the body's tensors, in some files
    ignored: ClassVar[str]  # a pattern for saved buffers that are not weights
    places: ClassVar[Mapping[str, Stored]]  # by role; {} is the layer, and .weight is left off

    quantization_config: Any = None

    @field_validator("quantization_config")
    @classmethod
    def _not_quantised(cls, value: Any) -> None:
        if value:
            raise ValueError("quantised checkpoints are not supported; use the original model")

    @abstractmethod
    def architecture(self) -> Architecture: ...

    def place_of(self, name: str) -> Stored:
        """For a name of `Architecture.tensor_shapes`."""
        leaf = "bias" if name.endswith(".bias") else "weight"
        layer, _, role = name.removesuffix(".bias").rpartition(".")
        place = self.places[role]
        return place._replace(
            name=f"{place.name.format(layer)}.{leaf}",
            transposed=place.transposed and leaf == "weight",
        )
