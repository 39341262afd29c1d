"""The estimator `transformer-trained`: one transformer for every problem."""
