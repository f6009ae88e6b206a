"""The types of a config's fields, with the ranges that a damaged file must not pass."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from umbel.model.ops import Activation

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
Taps = Annotated[int, Field(ge=2, le=16)]  # of a convolution
Positive = Annotated[float, Field(gt=0)]
HubActivation = Annotated[
    Activation, BeforeValidator(lambda name: _ACTIVATIONS.get(str(name), name))
]
