"""The kernels' choice of tokens beside the portable operations', for the check at load."""

import math
from array import array

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.backends.cuda.sampler import CudaLogits
from umbel.backends.pytorch.logits import TorchLogits
from umbel.protocols import NO_TOKEN, Edits, LogitsResult, SamplingBatch, SamplingParams

_TOLERANCE = 1e-4  # of a log-probability


def sampler_fault(vocab_size: int, device: torch.device) -> str | None:
    """What the kernels get wrong, or None. It also compiles all that a model of this size needs."""
    rng = np.random.default_rng(0)
    # In steps of 1/16, so that tokens tie as in 16-bit logits, and no others come close to a tie.
    logits = np.round(rng.normal(0, 3, (2, vocab_size)) * 16).astype(np.float32) / 16
    rows, cases = torch.from_numpy(logits).to(device), _cases(logits[0], rng)
    params, targets, edits = zip(*cases.values(), strict=True)
    numbers = range(len(cases))
    seeds, which = [2**64 - 1 - i for i in numbers], [int(each is None) for each in edits]
    batch = SamplingBatch(which, params, seeds, numbers, targets, edits)
    ours, theirs = (
        zip(*kind(rows).sample(batch), strict=True) for kind in (CudaLogits, TorchLogits)
    )
    for name, got, wanted in zip(cases, ours, theirs, strict=True):
        a, b = _numbers(LogitsResult(*got)), _numbers(LogitsResult(*wanted))
        if len(a) != len(b) or not np.allclose(a, b, rtol=0, atol=_TOLERANCE, equal_nan=True):
            return f"the choice of tokens differs from PyTorch's, for {name}"
    return None


def _cases(
    row: NDArray[np.float32], rng: np.random.Generator
) -> dict[str, tuple[SamplingParams, int, Edits | None]]:
    """The edits are to the likeliest tokens of `row`, where each shows in the candidates."""
    size, best = len(row), array("i", np.argsort(-row)[:12].tolist())
    few, mask = min(size, 24), (rng.random(size) < 0.8)
    allowed = np.packbits(mask, bitorder="little").tobytes()
    edits = Edits(best[2:8], array("i", range(1, len(best[2:8]) + 1)), best[8:10])
    edited = SamplingParams(
        repetition_penalty=1.25,
        prompt_tokens=best[:4],
        presence_penalty=0.113,
        frequency_penalty=0.027,
        logit_bias=dict(zip(best[::5], (0.71, 0.33, -math.inf), strict=False)),
        allowed=allowed,
        candidates=few,
    )
    return {
        "a greedy draw": (SamplingParams(top_logprobs=few), NO_TOKEN, None),
        "a plain draw": (SamplingParams(5.0), NO_TOKEN, Edits(allowed=allowed)),
        "top-k": (SamplingParams(1.5, top_k=40, top_p=0.613), NO_TOKEN, None),
        "top-p": (SamplingParams(1.2, top_p=0.213), NO_TOKEN, None),
        "min-p": (SamplingParams(2.0, min_p=0.3), NO_TOKEN, None),
        "a beam's candidates": (edited, NO_TOKEN, edits),
        "a target and a whole row": (SamplingParams(keep_row=True), size - 1, None),
    }


def _numbers(result: LogitsResult) -> NDArray[np.float64]:
    row = () if result.row is None else result.row
    parts = result[:3], result.top, result.candidates, row
    return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])
