"""The back end for CUDA, MPS and live modules. Importing any of its modules imports PyTorch."""
