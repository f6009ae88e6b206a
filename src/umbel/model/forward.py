"""The forward pass, for every family and every back end."""

from typing import Generic

from umbel.model.architecture import Architecture, Attention
from umbel.model.ops import Ops, Value


def forward(ops: Ops[Value], model: Architecture) -> Value:
    """Logits for the batch's selected rows: [selected, vocabulary]."""
    x = _embed(ops, model)  # [rows, width]
    for index, attention in enumerate(model.layers):
        layer = _Layer(ops, model, f"{index}.", attention, cache=index)
        x = layer.run(x, crosses=bool(model.encoder), select=index == len(model.layers) - 1)
    if model.norm and model.final_norm:
        x = ops.norm(x, "final_norm", model.norm)
    if model.output_scale != 1:
        x = ops.scale(x, model.output_scale)
    return ops.linear(x, "embedding" if model.tied else "head")


def encode(ops: Ops[Value], model: Architecture) -> None:
    """Read whole inputs, and leave the decoder's cross-attention keys and values in their pages."""
    x = _embed(ops, model)
    for index, attention in enumerate(model.encoder):
        # Nothing reads a layer's keys once it has run, so all borrow the first layer's cache.
        x = _Layer(ops, model, f"encoder.{index}.", attention, cache=0).run(x)
    if model.norm and model.final_norm:
        x = ops.norm(x, "encoder.final_norm", model.norm)
    for index in range(len(model.layers)):
        k, v = ops.linears(x, f"{index}.cross_key", f"{index}.cross_value")
        ops.store(k, v, index)


def _embed(ops: Ops[Value], model: Architecture) -> Value:
    x = ops.embed_tokens("embedding")
    if model.embedding_scale != 1:
        x = ops.scale(x, model.embedding_scale)
    return ops.add(x, ops.embed_positions("positions")) if model.learned_positions else x


class _Layer(Generic[Value]):
    def __init__(
        self, ops: Ops[Value], model: Architecture, prefix: str, attention: Attention, cache: int
    ) -> None:
        self._ops: Ops[Value] = ops
        self._model, self._prefix, self._attention, self._cache = model, prefix, attention, cache

    def run(self, x: Value, *, crosses: bool = False, select: bool = False) -> Value:
        part, attended = "attention", self._attend(self._enter(x, "attention"))
        if crosses:
            x = self._leave(x, attended, part, "attention_out")
            part, attended = "cross_attention", self._cross(self._enter(x, "cross_attention"))
        if select:  # the cache is complete, so the other rows have nothing left to give
            x, attended = self._ops.select_rows(x), self._ops.select_rows(attended)
        y = self._leave(x, attended, part, f"{part}_out")
        hidden = self._expand(self._enter(x if self._model.wiring == "parallel" else y))
        return self._leave(y, hidden, "feed_forward", "down")

    def _attend(self, x: Value) -> Value:
        ops, rotary = self._ops, self._attention.rotary
        q, k, v = ops.linears(x, *(self._prefix + role for role in ("query", "key", "value")))
        if self._model.head_norms:
            q, k = self._norm(q, "query"), self._norm(k, "key")
        if rotary:
            q, k = ops.rotary(q, rotary), ops.rotary(k, rotary)
        ops.store(k, v, self._cache)
        return ops.attention(q, self._cache, self._attention)  # [rows, heads * head_size]

    def _cross(self, x: Value) -> Value:
        q = self._ops.linear(x, f"{self._prefix}cross_query")
        return self._ops.attention(q, self._cache, Attention(self._attention.scale, sees="source"))

    def _expand(self, x: Value) -> Value:
        """[rows, feed_forward_width]"""
        gate = f"{self._prefix}gate" if self._model.gated else None
        return self._ops.expand(x, self._model.activation, f"{self._prefix}up", gate)

    def _enter(self, x: Value, part: str = "feed_forward") -> Value:
        return x if self._model.wiring == "post" else self._norm(x, part)

    def _leave(self, x: Value, inner: Value, part: str, matrix: str) -> Value:
        """Project a part's result back, and add it to the residual stream `x`."""
        ops, name = self._ops, self._prefix + matrix
        if self._model.wiring == "sandwich":
            return ops.add(x, self._norm(ops.linear(inner, name), matrix))
        x = ops.linear(inner, name, plus=x)
        return self._norm(x, part) if self._model.wiring == "post" else x

    def _norm(self, x: Value, role: str) -> Value:
        norm = self._model.norm
        return self._ops.norm(x, f"{self._prefix}{role}_norm", norm) if norm else x
