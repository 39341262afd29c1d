"""The CPU path: the model of `model.py` as matrix products joined by fused numba kernels."""
