"""From settings to fits, records on disk, and exponents."""
