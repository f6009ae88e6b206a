"""The forward pass, for every family and every back end."""

from umbel.model.architecture import Architecture
from umbel.model.ops import Ops, Value


def forward(ops: Ops[Value], model: Architecture) -> Value:
    """Logits for the batch's selected rows: [selected, vocabulary]."""
    x = ops.embed_tokens("embedding")  # [rows, width]
    if model.learned_positions:
        x = ops.add(x, ops.embed_positions("positions"))
    for layer in range(len(model.layers)):
        attended = _attend(ops, model, x, layer)  # [rows, heads * head_size]
        if layer == len(model.layers) - 1:
            # The cache is complete, so the other rows have nothing left to give.
            x, attended = ops.select_rows(x), ops.select_rows(attended)
        x = ops.add(x, ops.linear(attended, f"{layer}.attention_out"))
        x = ops.add(x, _feed_forward(ops, model, x, layer))
    x = ops.norm(x, "final_norm", model.norm)
    return ops.linear(x, "embedding" if model.tied else "head")


def _attend(ops: Ops[Value], model: Architecture, x: Value, layer: int) -> Value:
    attention = model.layers[layer]
    x = ops.norm(x, f"{layer}.attention_norm", model.norm)
    q, k, v = ops.linears(x, f"{layer}.query", f"{layer}.key", f"{layer}.value")
    if attention.rotary:
        q, k = ops.rotary(q, attention.rotary), ops.rotary(k, attention.rotary)
    return ops.attention(q, k, v, layer, attention)


def _feed_forward(ops: Ops[Value], model: Architecture, x: Value, layer: int) -> Value:
    x = ops.norm(x, f"{layer}.feed_forward_norm", model.norm)
    if model.gated:
        gate, up = ops.linears(x, f"{layer}.gate", f"{layer}.up")  # [rows, feed_forward_width]
        hidden = ops.activation(gate, model.activation, up)
    else:
        hidden = ops.activation(ops.linear(x, f"{layer}.up"), model.activation)
    return ops.linear(hidden, f"{layer}.down")
