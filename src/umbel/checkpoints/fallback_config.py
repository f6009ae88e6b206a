"""What Umbel knows of a model that transformers runs. This imports neither that nor PyTorch."""

from typing import Any, NamedTuple

from pydantic import AliasChoices, Field, field_validator

from umbel.checkpoints.families.base import Family
from umbel.checkpoints.families.fields import LayerCount
from umbel.model.architecture import Architecture, Stack
from umbel.model.ops import Parameter

_USUAL_CONTEXT = 2048  # for a model with no limit: BLOOM and Mamba were trained on so many


class Blueprint(NamedTuple):
    """A model as transformers builds it, with no weights."""

    reason: str | None  # why Umbel cannot run it, unless transformers was asked for
    model_class: Any
    hub_config: Any
    parameters: list[Parameter]
    embedding: str  # the name of its module
    vocab_size: int
    context_length: int | None


class FallbackConfig(Family):
    ignored = ""  # every tensor: placing them is for transformers

    model_type: str
    # A damaged count would keep transformers building layers for hours.
    layers: LayerCount | None = Field(
        None, validation_alias=AliasChoices("num_hidden_layers", "n_layer", "num_layers")
    )
    _blueprint: Blueprint

    @field_validator("quantization_config")
    @classmethod
    def _not_quantised(cls, value: Any) -> None:
        if value:
            raise ValueError("only Umbel's own families run quantised; use the original model")

    @property
    def blueprint(self) -> Blueprint:
        return self._blueprint

    def architecture(self) -> Architecture:
        blueprint = self._blueprint
        context, encoder = blueprint.context_length or _USUAL_CONTEXT, None
        if blueprint.hub_config.is_encoder_decoder:
            encoder = Stack(0, [], None, learned_positions=blueprint.context_length or 0)
        decoder = Stack(0, [], None)
        return Architecture(self.model_type, blueprint.vocab_size, context, decoder, False, encoder)
