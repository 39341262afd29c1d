"""The estimators that the transformers are compared with."""
