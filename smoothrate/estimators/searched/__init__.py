"""The estimator `transformer`: a search for heads and a spline fit, in a transformer's weights."""
