"""Compares `generate` before and after `umbel.patch`."""

import warnings

import torch
from transformers import GenerationMixin

import umbel


def original(model, **arguments):
    """What the same call gives without the patch."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    patched = vars(inner).pop("generate")
    try:
        assert inner.generate.__func__ is GenerationMixin.generate
        return model.generate(**arguments)
    finally:
        inner.generate = patched


def on_umbel(model, **arguments):
    """With no fall back to the original."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", umbel.UmbelWarning)
        return model.generate(**arguments)


def assert_equal(ours, theirs, atol=1e-4):
    """Ids exactly, with their dtype, and scores but for rounding. Only the cache may be missing."""
    assert type(ours) is type(theirs)
    if not isinstance(ours, torch.Tensor):
        ours = dict(ours)
        theirs = {k: v for k, v in theirs.items() if k not in ("cache", "past_key_values")}
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=atol)


def assert_same_call(model, atol=1e-4, **arguments):
    torch.manual_seed(0)
    theirs = original(model, **arguments)
    torch.manual_seed(0)
    assert_equal(on_umbel(model, **arguments), theirs, atol)
    return theirs
