"""Updating a model: optimisers, batches, steps, stacks and ranks."""
