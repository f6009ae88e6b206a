"""Takes values out of readings, and refuses those of a model that has gone wrong."""

import math
from collections.abc import Sequence

from umbel.errors import CheckpointError
from umbel.protocols import Reading
from umbel.results import Alternative
from umbel.text.tokenizer import Tokenizer


def check_finite(reading: Reading) -> None:
    if not math.isfinite(reading.log_normaliser):
        raise CheckpointError(
            "The model's logits are not finite: its weights hold NaN or overflow. "
            'Try dtype="float32", or an earlier checkpoint.'
        )


def logprob_of(reading: Reading) -> float:
    check_finite(reading)
    return reading.logprob


def alternatives(top: Sequence[tuple[int, float]], tokenizer: Tokenizer) -> list[Alternative]:
    return [Alternative(token, tokenizer.token_text(token), logprob) for token, logprob in top]
