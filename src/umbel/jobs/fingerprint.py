"""Tells models apart by their contents, since a training run saves new weights under old names."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from umbel.api.info import ModelInfo
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.errors import OptionError
from umbel.options import LoadOptions
from umbel.text.tokenizer import Tokenizer

_PROBE = "The 2 naïve owls'  wings,\n\tand 1234 猫."  # shows how a tokenizer splits and normalises
_SAMPLED_TOKENS = 2048


def fingerprint(info: ModelInfo, load: dict[str, Any]) -> dict[str, str]:
    """Of the model that `umbel.load(info.source, **load)` gave."""
    checkpoint = open_checkpoint(info.source, LoadOptions.parse(load))
    tokenizer, template = checkpoint.tokenizer, checkpoint.chat_template
    sampled = range(0, tokenizer.size, tokenizer.size // _SAMPLED_TOKENS + 1)
    text = [
        [tokenizer.token_bytes(token).hex() for token in sampled],
        sorted(tokenizer.special_tokens.items()),
        _probed(tokenizer),
        template and template.source,
        (checkpoint.bos_token_id, checkpoint.eos_token_ids, asdict(checkpoint.conventions)),
    ]
    # Rounded, since the last bit of a RoPE frequency depends on the machine's maths library.
    shape = json.dumps(asdict(checkpoint.architecture), default=sorted)
    model = hashlib.sha256(repr(json.loads(shape, parse_float=_rounded)).encode())
    for name in sorted(checkpoint.weights):
        for _, rows in checkpoint.weights[name].slices():
            model.update(np.ascontiguousarray(rows).data)
    return {
        "model": model.hexdigest(),
        "tokenizer": hashlib.sha256(json.dumps(text).encode()).hexdigest(),
        "dtype": info.dtype,
        "backend": info.backend,
    }


def _rounded(number: str) -> str:
    return f"{float(number):.6g}"


def _probed(tokenizer: Tokenizer) -> list[int] | None:
    try:
        return tokenizer.encode(_PROBE)
    except OptionError:  # a vocabulary of characters
        return None
