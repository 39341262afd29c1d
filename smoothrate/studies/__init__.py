"""What a user runs: a sweep or a preset, from its settings to its report."""
