"""Marian, as in OPUS-MT: BART's layers, with sinusoids for positions."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from umbel.checkpoints.families.bart import POSITIONS, Bart
from umbel.checkpoints.families.fields import Size
from umbel.model.weights import Tensor


class Marian(Bart):
    embedding_norm = None

    model_type: str = "marian"
    vocab_size: Size = 58101
    # No tensor has to be that large, so nothing else would catch a damaged value.
    max_position_embeddings: Annotated[int, Field(ge=1, le=65536)] = 1024
    share_encoder_decoder_embeddings: Literal[True] = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 0
    decoder_start_token_id: int | None = 58100
    forced_eos_token_id: int | list[int] | None = 0

    def _positions(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only some files have them."""
        computed = Tensor((self.max_position_embeddings, self.d_model), "float32", self._sinusoids)
        return {name: tensors.get(name, computed) for name in POSITIONS}

    def _sinusoids(self, start: int, stop: int) -> NDArray[np.float32]:
        """All the sines, and then all the cosines."""
        size = self.d_model
        angles = np.arange(start, stop)[:, None] / 10000 ** (np.arange(0, size, 2) / size)
        return np.hstack([np.sin(angles), np.cos(angles[:, : size // 2])]).astype(np.float32)
