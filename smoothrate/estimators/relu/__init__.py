"""The estimator `transformer-relu`: the paper's class, with every weight learned from data."""
