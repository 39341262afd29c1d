"""The paper's experiments as sweeps over seeds, with a verdict on each claim."""
