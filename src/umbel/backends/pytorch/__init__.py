"""The portable path: PyTorch's own operations, on any device. Its modules import PyTorch."""
