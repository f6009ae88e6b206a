"""The operations that a back end provides."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from umbel.model.architecture import Activation, Attention, Norm, Rotary

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """Operations on one batch. A value is [rows, width], with a row for each new token.

    Weights go by name. A norm or matrix called `name` has the bias `name.bias`, if that exists.
    """

    def embed_tokens(self, name: str) -> Value: ...

    def embed_positions(self, name: str) -> Value: ...

    def norm(self, x: Value, name: str, norm: Norm) -> Value: ...

    def linear(self, x: Value, name: str, plus: Value | None = None) -> Value:
        """name(x) + plus"""

    def linears(self, x: Value, *names: str) -> Sequence[Value]:
        """Several linear layers on one input, which a back end may run as one."""

    def rotary(self, x: Value, rotary: Rotary) -> Value: ...

    def store(self, k: Value, v: Value, layer: int) -> None:
        """Write each row's keys and values to its slot in a layer's cache."""

    def attention(self, q: Value, layer: int, attention: Attention) -> Value:
        """Attend to what a layer's cache holds."""

    def expand(self, x: Value, kind: Activation, up: str, gate: str | None = None) -> Value:
        """kind(up(x)) or, with a gate, kind(gate(x)) * up(x)"""

    def add(self, a: Value, b: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def select_rows(self, x: Value) -> Value:
        """Keep the rows that need logits."""
