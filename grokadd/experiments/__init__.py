"""One training run in a folder, from its settings to its report."""
