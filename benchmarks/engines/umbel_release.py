"""Umbel's last release, which has an environment of its own."""

from benchmarks.engines.umbel import Engine

__all__ = ["Engine"]
