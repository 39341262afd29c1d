"""Sets of runs, and verdicts on them: seeds and sweeps."""
