"""Takes values out of readings, and refuses those of a model that has gone wrong."""

import math

from umbel.errors import CheckpointError, OptionError
from umbel.protocols import Reading


def check_finite(reading: Reading) -> None:
    if not math.isfinite(reading.log_normaliser):
        raise CheckpointError(
            "The model's logits are not finite: its weights hold NaN or overflow. "
            'Try dtype="float32", or an earlier checkpoint.'
        )


def logprob_of(reading: Reading) -> float:
    check_finite(reading)
    return reading.logprob


def token_of(reading: Reading) -> int:
    check_finite(reading)
    if reading.token is None:
        raise OptionError(
            "Every token is banned. Loosen logit_bias, or the end tokens that min_tokens or "
            "never_end rule out."
        )
    return reading.token
