"""The transformer, and the engines that run it."""
