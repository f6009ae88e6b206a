"""Checkpoints that keep a matrix as several tensors: its codes, their scales and so on."""
