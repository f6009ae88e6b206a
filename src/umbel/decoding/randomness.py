"""Every random choice is a hash of where it happens, so no request can disturb another."""

import secrets

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_SEED_BITS = 53  # so that a reported seed survives JSON and JavaScript
_APART = 2**40  # apart from every sample index and token id


def _mix(state: int, number: int) -> int:
    """SplitMix64's output `number` + 1 from `state`. The kernels mix in token ids the same way."""
    z = (state + (number + 1) * _GOLDEN) & _MASK
    z = ((z ^ (z >> 30)) * _FIRST) & _MASK
    z = ((z ^ (z >> 27)) * _SECOND) & _MASK
    return z ^ (z >> 31)


def fresh_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def prompt_seed(seed: int, prompt: int) -> int:
    """The seed for a prompt of a batch. The first has the batch's own."""
    return _mix(_mix(seed, 0), _APART + prompt) >> (64 - _SEED_BITS) if prompt else seed


def path_key(parent_key: int, token: int) -> int:
    """The noise key of a sequence, from that of the sequence without its last token."""
    return _mix(parent_key, _APART + token)  # apart from the parent's noise for this token


def gumbel_noise(key: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """Each token's noise, as the kernels draw it."""
    z = (ids.astype(np.uint64) + 1) * _GOLDEN + key
    z = (z ^ (z >> 30)) * _FIRST
    z = (z ^ (z >> 27)) * _SECOND
    uniform = (((z ^ (z >> 31)) >> 12) + 0.5) / 2**52
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def sample_seed(seed: int, sample: int) -> int:
    return _mix(_mix(seed, 0), sample)


def noise_key(sample_seed: int, step: int) -> int:
    """As the runners make it from a `LogitsRequest`."""
    return _mix(sample_seed, step)
