"""A model as version 1 of a job's record hashed it. These names and their order are fixed."""

import json
from typing import Any

from umbel.checkpoints.checkpoint import Checkpoint
from umbel.model.architecture import Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.weights import Tensor


def as_version_1(checkpoint: Checkpoint) -> tuple[str, list[Tensor]]:
    """Its description, and its tensors. All its layers had the sizes of the first."""
    model, decoder = checkpoint.architecture, checkpoint.architecture.decoder
    if not decoder.find(Dense):  # no such model could be opened then
        return "", []
    layer, mixer, mlp = decoder.layers[0], decoder.find(Attention)[0], decoder.find(Dense)[0]
    weights = {
        name.replace("mlp_norm", "feed_forward_norm").replace("mlp_out_norm", "down_norm"): tensor
        for name, tensor in checkpoint.weights.items()
    }
    fields = {
        "family": model.family,
        "vocab_size": model.vocab_size,
        "context_length": model.context_length,
        "width": decoder.hidden_size,
        "heads": mixer.heads,
        "kv_heads": mixer.kv_heads,
        "head_size": mixer.head_size,
        "feed_forward_width": mlp.intermediate_size,
        "layers": _attentions(decoder),
        "norm": layer.norm and {"kind": layer.norm.kind, "epsilon": layer.norm.epsilon},
        "activation": mlp.activation,
        "gated": mlp.gated,
        "tied": model.tied,
        "learned_positions": bool(decoder.learned_positions),
        "biased": sorted({name.split(".")[-2] for name in weights if name.endswith(".bias")}),
        "wiring": layer.wiring,
        "head_norms": bool(mixer.head_norm),
        "final_norm": bool(decoder.norm) or layer.wiring != "post",  # even with no norms at all
        "embedding_scale": decoder.embedding_scale,
        "output_scale": model.output_scale,
        "encoder": _attentions(model.encoder) if model.encoder else [],
    }
    # Rounded, since the last bit of a RoPE frequency depends on the machine's maths library.
    rounded = json.loads(json.dumps(fields), parse_float=lambda number: f"{float(number):.6g}")
    return repr(rounded), [weights[name] for name in sorted(weights)]


def _attentions(stack: Stack) -> list[dict[str, Any]]:
    return [_attention(mixer) for mixer in stack.find(Attention) if mixer.sees != "source"]


def _attention(mixer: Attention) -> dict[str, Any]:
    rotary, bias = mixer.rotary, mixer.position_bias
    return {
        "scale": mixer.spec.scale,
        "rotary": rotary and {"frequencies": rotary.frequencies, "amplitude": rotary.amplitude},
        "window": mixer.window,
        "bias": bias and {"table": bias.table, "buckets": bias.buckets},
        "sees": mixer.sees,
    }
