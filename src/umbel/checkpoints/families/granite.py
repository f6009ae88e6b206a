"""Granite: Llama with four multipliers, and with a dense MLP or experts."""

from dataclasses import replace

from umbel.checkpoints.families.experts import WithExperts
from umbel.checkpoints.families.fields import Positive
from umbel.checkpoints.families.llama import Llama
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention


class Granite(Llama):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # a divisor

    def attention(self, window: int | None) -> Attention:
        return replace(super().attention(window), scale=self.attention_multiplier)

    def layer(self, window: int | None) -> Layer:
        return replace(super().layer(window), block_scale=self.residual_multiplier)

    def decoder(self) -> Stack:
        return replace(super().decoder(), embedding_scale=self.embedding_multiplier)

    def architecture(self) -> Architecture:
        return replace(super().architecture(), output_scale=1 / self.logits_scaling)


class GraniteMoe(WithExperts, Granite):
    def layer(self, window: int | None) -> Layer:
        return replace(super().layer(window), mlp=self.experts(self.intermediate_size))
