"""The helix in number embeddings: its fit, its test, its sources and its use."""
