"""Umbel beside other engines. `make bench ARGS=--help` lists the sections and flags."""
