"""The definition of a draw, in plain NumPy with a full sort."""

import numpy as np


def mixed(state, numbers):
    """SplitMix64."""
    z = np.uint64(state) + (np.array(numbers, np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def gumbel_noise(seed, step, size):
    uniform = ((mixed(mixed(seed, [step])[0], np.arange(size)) >> 12) + 0.5) / 2**52
    return -np.log(-np.log1p(-uniform))


def edited(logits, request):
    x, params = logits.copy(), request.params
    output, counts, banned, mask = request.edits or ([], [], [], None)
    ids, penalty = [*params.prompt_tokens, *output], params.repetition_penalty
    x[ids] = np.where(x[ids] > 0, x[ids] / penalty, x[ids] * penalty)
    for token, amount in params.logit_bias.items():
        x[token] += amount
    for token, count in zip(output, counts, strict=True):
        x[token] -= params.presence_penalty + count * params.frequency_penalty
    x[list(banned)] = -np.inf
    if mask := mask or params.allowed:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        x[bits[: len(x)] == 0] = -np.inf
    return x.astype(np.float64)


def distribution(logits, request):
    x, params = edited(logits, request), request.params
    order = np.argsort(-x, kind="stable")
    p = np.exp((x - x.max()) / params.temperature)
    if 0 < params.top_k < len(x):
        p[x < x[order[params.top_k - 1]]] = 0
    if params.top_p < 1:
        mass_before = (np.cumsum(p[order]) - p[order]) / p.sum()
        p[order[mass_before >= params.top_p]] = 0
    p[p < params.min_p * p.max()] = 0
    return p / p.sum()


def choose(logits, request):
    if request.params.temperature == 0:
        return int(edited(logits, request).argmax())
    with np.errstate(divide="ignore"):
        scores = np.log(distribution(logits, request))
    return int((scores + gumbel_noise(request.seed, request.step, len(logits))).argmax())


def log_softmax(logits):
    x = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
