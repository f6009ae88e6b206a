"""What each tensor of PEFT's file is, and which of the model's weights it changes."""

import re
from pathlib import Path

from umbel.checkpoints.adapters.merging import Adapter
from umbel.checkpoints.adapters.peft_config import PeftConfig
from umbel.checkpoints.families.base import Family
from umbel.checkpoints.families.experts import plain_name
from umbel.checkpoints.naming import bare_name
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, Weights

WHOLE = "the whole"  # the part that replaces a weight
TOKENS = "token_adapter.trainable_tokens_delta"  # the part that replaces some of its rows

_KEY = re.compile(
    r"(?P<module>.*?)(?P<nesting>(\.base_layer)*)\.(?P<part>lora_[AB]\.weight|lora_B\.bias"
    rf"|lora_embedding_[AB]|lora_magnitude_vector|{re.escape(TOKENS)})"
)
_WRAPPER = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")
_FUSED = "down_proj", "gate_up_proj"  # PEFT wraps the first around the second


class PeftAdapter(Adapter):
    def __init__(self, origin: Path, saved: Weights, config: PeftConfig, family: Family) -> None:
        super().__init__(origin)
        self.config, self.family = config, family
        self._known_as: dict[str, str] = {}  # for each weight, its name in PEFT's config
        for key, tensor in saved.items():
            # A saved module can come with its frozen original, and under two names.
            alias = re.sub(r"\.modules_to_save(\.default)?\.", ".", key)
            if ".original_module." not in key and (alias == key or alias not in saved):
                self._read(bare_name(key, "base_model.model."), tensor)

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        return self.config.rank_and_scale(self._known_as[target])

    def tokens_of(self, target: str) -> list[int] | None:
        return self.config.tokens_of(self._known_as.get(target, target))

    def _read(self, key: str, tensor: Tensor) -> None:
        match = _KEY.fullmatch(key)
        name, part = (
            (self._weight(match), match["part"]) if match else (_WRAPPER.sub("", key), WHOLE)
        )
        target = bare_name(name, self.family.prefix)
        if self.family.ignores(target):
            return
        if target in self.family.copies and self.family.architecture().encoder:
            raise CheckpointError(
                f"The adapter {self.origin} changes {target} on its own, but in Umbel the encoder "
                "and the decoder share one embedding. Train it without that module."
            )
        target = plain_name(self.family.copies.get(target, target))
        if match:
            self._known_as[target] = name if self.config.targets(name) else match["module"]
        self.add(target, part.removesuffix(".weight"), tensor)

    def _weight(self, key: re.Match[str]) -> str:
        """A key names a module, and tells its fused tensors apart only by how deep they lie."""
        module, depth = key["module"], key["nesting"].count(".")
        fused = [name for leaf in _FUSED if self.config.targets(name := f"{module}.{leaf}")]
        if module.endswith(".experts") and depth < len(fused):
            return fused[depth]
        return f"{module}.{'bias' if key['part'].endswith('.bias') else 'weight'}"
