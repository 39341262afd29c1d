"""Learning curves: reading them, fitting power laws to them, and showing them."""
