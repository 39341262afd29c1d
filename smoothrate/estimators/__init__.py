"""The estimators that a sweep can fit. Each is `factory(task)` with `fit` and `predict`."""
