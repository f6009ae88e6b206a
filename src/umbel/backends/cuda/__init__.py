"""The back end for NVIDIA GPUs: kernels in Triton, and a runner that replays them as graphs."""
