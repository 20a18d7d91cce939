"""PyTorch: Python reads one vector a step, and then runs in-place kernels or skips."""
