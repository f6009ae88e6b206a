"""Tells models apart by their contents, since a training run saves new weights under old names.

Records on users' disks hold these hashes, so a change to what goes into them needs a new version.
"""

import hashlib
import json
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

import umbel
from umbel.api.info import ModelInfo
from umbel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from umbel.checkpoints.families import GENERATION_CONFIG
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import Fields, read_fields
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.token_ids import OutputRules
from umbel.checkpoints.tokenizer_settings import chat_template, named_tokens
from umbel.errors import OptionError
from umbel.jobs.version_1 import as_version_1, with_rules_of_version_1
from umbel.model.quantised import READABLE, as_stored
from umbel.model.weights import Tensor, Weights
from umbel.options import LoadOptions

_PROBE = "The 2 naïve owls'  wings,\n\tand 1234 猫."  # shows how a tokenizer splits and normalises
_SAMPLED_TOKENS = 2048
_CONVENTIONS = ("slides", "parse_special", "any_length", "frame")
# Settings that say how a model was trained or saved. The tokenizer's hash has the token ids.
_IRRELEVANT = re.compile(
    r".*(name_or_path|dropout(_rate)?|_pdrop|_token_id)|(torch_)?dtype|initializer_.*"
    r"|architectures|revision|transformers_version|use_cache"
)


def fingerprint(info: ModelInfo, load: dict[str, Any], *, version_1: bool) -> dict[str, str]:
    """Of the model that `umbel.load(info.source, **load)` gave, and of what runs it."""
    checkpoint = open_checkpoint(info.source, LoadOptions.parse(load), again=True)
    hashes = {
        "model": _hash(*_files(checkpoint.saved.stored)),
        "tokenizer": _hash(_text_handling(checkpoint), []),
        **({"version_1_tokenizer": _version_1_tokenizer(checkpoint)} if version_1 else {}),
        "dtype": info.dtype,
        "backend": info.backend,
        "umbel": umbel.__version__,
        "instruction_set": info.instruction_set,
    }
    if loras := checkpoint.options.lora:
        each = {name: _of_adapter(source) for name, source in loras.items()}
        hashes["model"] = _hash(json.dumps([hashes["model"], each], sort_keys=True), [])
    if info.backend == "torch":  # which has two kinds
        hashes["kernels"] = str(info.kernels)
    falls_back = info.backend == "transformers"
    if falls_back:
        hashes["transformers"] = sys.modules["transformers"].__version__
    if version_1:  # which had neither of these, so no hash can match
        hashes["version_1_model"] = "" if falls_back or loras else _hash(*as_version_1(checkpoint))
    return hashes


def _hash(description: str, tensors: list[Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for tensor in tensors:
        for _, rows in tensor.slices():
            digest.update(np.ascontiguousarray(rows).data)
    return digest.hexdigest()


def _of_adapter(source: str) -> str:
    """With its chat template and its end tokens."""
    from umbel.checkpoints.adapters.unmerged import open_peft

    path, config, tensors = open_peft(source)
    (description, stored), folder = _files([(config, tensors)]), tokenizer_folder(path.parent)
    ends = read_fields(path.parent / GENERATION_CONFIG, TokenIds).eos_token_id
    text = [chat_template(folder), named_tokens(folder), ends]
    return _hash(json.dumps([description, *text], sort_keys=True), stored)


def _files(files: Iterable[tuple[Fields, Weights]]) -> tuple[str, list[Tensor]]:
    """An adapter counts unmerged, since the last bits of a merge depend on the machine."""
    description, tensors = [], []
    for config, stored in files:
        settings = {k: v for k, v in config.raw.items() if not _IRRELEVANT.fullmatch(str(k))}
        # A tensor that is empty, a scalar or not of floats is a buffer that nothing reads.
        names = sorted(n for n, t in stored.items() if t.dtype in READABLE and min(t.shape or [0]))
        description.append([settings, {n: (stored[n].dtype, stored[n].shape) for n in names}])
        tensors += [as_stored(stored[name]) for name in names]
    return json.dumps(description, sort_keys=True, default=str), tensors


def _version_1_tokenizer(checkpoint: Checkpoint) -> str:
    return _hash(_text_handling(with_rules_of_version_1(checkpoint)), [])


def _text_handling(checkpoint: Checkpoint) -> str:
    tokenizer, template = checkpoint.tokenizer, checkpoint.chat_template
    try:
        probed = tokenizer.encode(_PROBE)
    except OptionError:  # a vocabulary of characters
        probed = None
    size = min(tokenizer.size, checkpoint.architecture.vocab_size)  # no prompt can use the rest
    sampled = range(0, size, size // _SAMPLED_TOKENS + 1)
    pieces = [tokenizer.token_bytes(token).hex() for token in sampled]
    specials = sorted(item for item in tokenizer.special_tokens.items() if item[0] < size)
    conventions = {name: getattr(checkpoint.saved.conventions, name) for name in _CONVENTIONS}
    prompting = checkpoint.bos_token_id, checkpoint.eos_token_ids, conventions
    rules = [checkpoint.output_rules] if checkpoint.output_rules != OutputRules() else []
    return json.dumps([pieces, specials, probed, template and template.source, prompting, *rules])
