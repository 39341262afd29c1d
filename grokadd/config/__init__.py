"""A run's settings and recipes."""
