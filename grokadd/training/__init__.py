"""The training loop, its optimiser, its batches and its processes."""
