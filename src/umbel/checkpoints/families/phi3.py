"""Phi-3 and Phi-4: Llama with fused matrices, and a window."""

from typing import ClassVar

from umbel.checkpoints.families.base import Stored
from umbel.checkpoints.families.fields import Positive, Size
from umbel.checkpoints.families.llama import LlamaLayout
from umbel.checkpoints.families.rope import Rope


class Phi3(LlamaLayout):
    places: ClassVar[dict[str, Stored]] = (
        LlamaLayout.places
        | dict.fromkeys(("query", "key", "value"), Stored("layers.{}.self_attn.qkv_proj"))
        | dict.fromkeys(("gate", "up"), Stored("layers.{}.mlp.gate_up_proj"))
    )
    turns_part_of_a_head = True

    vocab_size: Size = 32064
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers

    @property
    def rope(self) -> Rope:
        if (rope := super().rope).kind not in ("longrope", "yarn"):  # early files call it yarn
            return rope
        trained = {"original_max_position_embeddings": self.original_max_position_embeddings}
        return rope.model_copy(update={"kind": "longrope", **trained})
