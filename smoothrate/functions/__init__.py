"""Function spaces, random targets in them, and the least risk that any estimator can have."""
