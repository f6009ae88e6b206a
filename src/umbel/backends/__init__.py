"""Runners: each turns a batch into logits."""
