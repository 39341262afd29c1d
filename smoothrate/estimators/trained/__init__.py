"""The estimator `transformer-trained`: the paper's class, with every weight learned from data."""
