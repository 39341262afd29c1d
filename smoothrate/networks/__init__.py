"""The paper's class of transformers, and members of it that are written down by hand."""
