"""Checkpoints, and runs read back from their folders."""
