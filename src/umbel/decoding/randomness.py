"""Every random choice is a hash of where it happens, so no request can disturb another."""

import secrets

_MASK = 2**64 - 1
_SEED_BITS = 53  # so that a reported seed survives JSON and JavaScript
_PROMPTS = 2**40  # apart from every sample index


def _mix(state: int, number: int) -> int:
    """SplitMix64's output `number` + 1 from `state`. The kernels mix in token ids the same way."""
    z = (state + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def fresh_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def prompt_seed(seed: int, prompt: int) -> int:
    """The seed for a prompt of a batch. The first has the batch's own."""
    return _mix(_mix(seed, 0), _PROMPTS + prompt) >> (64 - _SEED_BITS) if prompt else seed


def noise_key(seed: int, sample: int, step: int) -> int:
    return _mix(_mix(_mix(seed, 0), sample), step)
