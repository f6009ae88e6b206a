"""The operations that a back end provides."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from umbel.model.declarations import (
    Activation,
    AttentionSpec,
    KVSpec,
    Linear,
    Norm,
    Parameter,
    Rotary,
)

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """Operations on one batch. A value is [rows, size], with a row for each new token."""

    def embed_tokens(self, table: Parameter) -> Value: ...

    def embed_positions(self, table: Parameter) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        """linear(x) + residual"""

    def linears(self, x: Value, linear: Linear) -> Sequence[Value]:
        """A result for each of its matrices."""

    def activate(self, x: Value, linear: Linear, kind: Activation, *, wide: bool = False) -> Value:
        """kind(up(x)), or kind(gate(x)) * up(x). A `wide` result can pass float16's range."""

    def rotary(self, x: Value, rotary: Rotary, head_size: int) -> Value: ...

    def store(self, k: Value, v: Value, cache: KVSpec) -> None:
        """Write each row's keys and values to its slot."""

    def attention(self, q: Value, spec: AttentionSpec) -> Value: ...

    def add(self, a: Value, b: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def select_rows(self, x: Value) -> Value:
        """Keep the rows that need logits."""
