"""Convergence rates: what the theorem predicts, and what a measured curve shows."""
