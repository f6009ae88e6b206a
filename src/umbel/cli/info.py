"""`umbel info`."""

import json
from dataclasses import asdict
from typing import Any

import click

import umbel
from umbel.cli.flags import as_flags, load_model, model_flags


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(as_json: bool, **flags: Any) -> None:
    """Show a model's shape, size and tokenizer, and how it runs here."""
    with load_model(flags, one_request=False) as model:
        if as_json:
            loaded = {name: asdict(each) for name, each in model.adapters.items()}
            click.echo(json.dumps(asdict(model.info) | ({"adapters": loaded} if loaded else {})))
            return
        for label, value in _describe(model).items():
            click.echo(f"{label:<17}{value}")


info.params += model_flags()


def _describe(model: "umbel.LanguageModel") -> dict[str, object]:
    facts = model.info

    def token(id: int) -> str:
        return f"{model.tokenizer.token_bytes(id).decode(errors='replace')!r} ({id})"

    stored = f", stored as {facts.checkpoint_dtype}" * (facts.checkpoint_dtype != facts.dtype)
    encoder = f" (and {facts.encoder_layers} in the encoder)" if facts.encoder_layers else ""
    split = f", rank 0 of {facts.tensor_parallel}" if facts.tensor_parallel > 1 else ""
    recurrent = f" ({facts.recurrent_layers} recurrent)" if facts.recurrent_layers else ""
    experts = f"{facts.experts}, of which a token takes {facts.experts_per_token}"
    states = f" and {facts.cache_states:,} recurrent states" if facts.cache_states else ""
    loaded = [f"{n} (rank {a.rank}, {_size(a.weight_bytes)})" for n, a in model.adapters.items()]
    rows: dict[str, object] = {
        "Model": facts.source,
        "Folder": facts.folder,
        **({"Adapter": facts.adapter} if facts.adapter else {}),
        **({"Loaded adapters": ", ".join(loaded)} if loaded else {}),
        "Family": facts.family,
        "Parameters": f"{facts.parameters:,}",
        "Weights": f"{_size(facts.weight_bytes)} in {facts.dtype}{stored}",
        "Layers": f"{facts.layers}{encoder}{recurrent}",
        "Width": f"{facts.width} (feed-forward {facts.feed_forward_width})",
        **({"Experts": experts} if facts.experts else {}),
        "Heads": f"{facts.heads} of size {facts.head_size} ({facts.kv_heads} for keys and values)",
        "Context": f"{facts.context_length:,} tokens",
        "Tokenizer": f"{facts.tokenizer}, {facts.vocab_size:,} tokens",
        "Start token": "none" if facts.bos_token_id is None else token(facts.bos_token_id),
        "End tokens": ", ".join(map(token, facts.eos_token_ids)) or "none",
        "Chat template": "yes" if facts.has_chat_template else "no",
        "Model defaults": as_flags(facts.model_defaults) or "none",
        "Draft model": facts.draft,
        "Back end": facts.backend,
        "Kernels": (facts.kernels or "the model's own") + ", in CUDA graphs" * facts.compiled,
        "Bit-identical": "yes" if facts.bit_identical else "no",
        "Device": facts.device + split,
        "Instruction set": facts.instruction_set,
        "Threads": facts.threads,
        "KV cache": f"up to {_size(facts.cache_bytes)}, {facts.cache_tokens:,} tokens{states}",
    }
    if facts.backend == "transformers":
        rows["KV cache"] = "the model's own, with no limit"
    if not facts.feed_forward_width:
        rows["Width"] = facts.width
    if not facts.draft:
        del rows["Draft model"]
    if not facts.heads:
        del rows["Heads"]
    return rows


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
