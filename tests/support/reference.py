"""The definition of a draw, in plain NumPy with a full sort."""

import numpy as np


def gumbel_noise(key, size):
    z = np.uint64(key) + np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    uniform = (((z ^ (z >> 31)) >> 12) + 0.5) / 2**52
    return -np.log(-np.log1p(-uniform))


def edited(logits, draw):
    x = logits.copy()
    ids = list(draw.penalised)
    x[ids] = np.where(x[ids] > 0, x[ids] / draw.penalty, x[ids] * draw.penalty)
    for token, amount in draw.bias:
        x[token] += amount
    if draw.allowed is not None:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), bitorder="little")
        x[bits[: len(x)] == 0] = -np.inf
    return x.astype(np.float64)


def distribution(logits, draw):
    x = edited(logits, draw)
    order = np.argsort(-x, kind="stable")
    p = np.exp((x - x.max()) / draw.temperature)
    if 0 < draw.top_k < len(x):
        p[x < x[order[draw.top_k - 1]]] = 0
    if draw.top_p < 1:
        mass_before = (np.cumsum(p[order]) - p[order]) / p.sum()
        p[order[mass_before >= draw.top_p]] = 0
    p[p < draw.min_p * p.max()] = 0
    return p / p.sum()


def choose(logits, draw):
    if draw.temperature == 0:
        return int(edited(logits, draw).argmax())
    with np.errstate(divide="ignore"):
        scores = np.log(distribution(logits, draw))
    return int((scores + gumbel_noise(draw.key, len(logits))).argmax())


def log_softmax(logits):
    x = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
