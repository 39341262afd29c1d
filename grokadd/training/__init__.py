"""The training loop, its optimiser, its batches and its processes."""

from smoothrate._runkit.moves import forwarded

__getattr__ = forwarded(__name__)  # this folder was once a single module
