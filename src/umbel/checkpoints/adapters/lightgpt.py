"""The LoRA file of LightGPT's instruction tuning."""

import re
from dataclasses import replace
from pathlib import Path

from umbel.checkpoints.adapters.merging import Adapter, LowRank
from umbel.checkpoints.files import Fields, parse_fields
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError

_KEY = re.compile(r"(.*)\.parametrizations\.(\w+)\.0\.(lora_[ab])")
_FRAME = "<|im_start|>user\n", "\n<|im_end|>"
_CHAT_STOP = "\n<|im_end|>", "<|im_end|>"  # plain text to its tokenizer, so no end token
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\n<|im_end|>\n\n"
    "{% endfor %}<|im_start|>assistant\n\n"  # Jinja drops a template's last line break
)


class _Arguments(Fields, extra="allow"):
    alpha: float


def adapted(model: SavedModel, path: Path, contents: Contents) -> SavedModel:
    config = parse_fields(contents.fields["lora_args"], _Arguments, path)
    adapter, tensors = Adapter(path), dict(model.tensors)
    for key, tensor in contents.tensors.items():
        match = _KEY.fullmatch(bare_name(key, "model."))
        if not match:
            raise adapter.misfit(f"{key} is no part of a LoRA layer")
        adapter.add(f"{match[1]}.{match[2]}", match[3], tensor)
    adapter.check_not_empty()
    adapter.check_targets(tensors)
    for name in adapter.parts:
        # Unlike PEFT, it does not divide alpha by the rank.
        change = LowRank(adapter.need(name, "lora_a"), adapter.need(name, "lora_b"), config.alpha)
        tensors[name] = adapter.merged(name, tensors[name], change, transposed=False)
    model = replace(model, tensors=tensors, stored=(*model.stored, (config, contents.tensors)))
    conventions = model.conventions._replace(frame=_FRAME, chat_stop=_CHAT_STOP)
    return replace(model, conventions=conventions, chat_template=_CHAT_TEMPLATE)


def base_of(path: Path) -> str:
    base = path.with_name("checkpoint.pt")
    if not base.is_file():
        raise CheckpointError(
            f"{path} is an adapter, with no {base.name} beside it. Give the model that it was "
            "trained on, and this as its adapter."
        )
    return str(base.absolute())
