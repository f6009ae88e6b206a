"""`make gpu-check`: the GPU tests and a race against transformers, offline and against a clock."""
